// Sampling. It draws the same noise as the CPU, and sorts nothing.
//
// Many blocks first edit and survey a part of a row each, which is all that greedy sampling needs.
// One block for each row then applies the filters, and skips the tokens that the survey rules out.
#include "kernels/cuda/radix_select.cuh"
#include "kernels/cuda/sampling.cuh"

namespace sfi::cuda {
namespace {

constexpr int kPartTokens = 1024;
constexpr int kPartThreads = 256;
constexpr int kMaxThreads = 1024;
using Mass = Cutoff::Mass;
constexpr float kMassOfOne = Cutoff::kMassOfOne;

struct PartSurvey {
  RankedCandidate best;  // after the edits
  float lse;             // before them; only if the row wants log-probabilities
};

struct SampleLaunch {
  SampleArgs args;
  int num_parts;
  PartSurvey* surveys;  // [rows][parts]
  float* edited;        // [rows][num_tokens]
};

struct SampleRoom {
  RadixRoom<Mass> radix;
  ReduceRoom reduce;
};

__device__ ReduceRoom& reduce_room() { return shared_memory<SampleRoom>().reduce; }

// The grid is [rows][parts].
__global__ void survey_kernel(const __grid_constant__ SampleLaunch p) {
  take_turn();
  const SampleArgs& args = p.args;
  const SampleRow row = args.rows.address()[blockIdx.x];
  const float* logits = row_of(args.logits, blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * kPartTokens;
  const int count = Min()(static_cast<int>(args.num_tokens) - first, kPartTokens);
  PartSurvey survey{};
  if (row.sampling.logprobs) {
    survey.lse = log_sum_exp(
        Min()(static_cast<int>(args.num_logits) - first, kPartTokens),
        [&](int i) { return logits[first + i]; }, reduce_room());
  }
  if (row.is_edited()) {
    float* edited = p.edited + blockIdx.x * args.num_tokens;
    edit_logits(args, row, first, count, logits + first, edited + first);
    logits = edited;
  }
  survey.best = best_below(logits, first, count, UINT64_MAX, reduce_room());
  if (thread_index() == 0) p.surveys[int64_t{blockIdx.x} * p.num_parts + blockIdx.y] = survey;
}

// One row's choice at a temperature.
class Draw {
 public:
  __device__ Draw(const SampleLaunch& p, const SampleRow& row, const float* logits, Token best)
      : sampling_(row.sampling),
        logits_(logits),
        count_(static_cast<int>(p.args.num_tokens)),
        highest_(logits[best]) {
    if (sampling_.top_k > 0 && sampling_.top_k < count_)
      keep_top_k(p.surveys + int64_t{blockIdx.x} * p.num_parts, p.num_parts);
    if (sampling_.top_p < 1) keep_top_p();
    raise_least(sampling_.min_p);
  }

  __device__ Token run(const SampleRow& row, Token best) const {
    const auto weight_at = [&](int token) { return weight_of(token); };
    return run_race(row, 0, count_, weight_at, {best}, reduce_room()).token;
  }

 private:
  __device__ float weight_for(float logit) const {
    return fmaxf(expf((logit - highest_) / sampling_.temperature), 0);  // 0 for NaN
  }

  // Zero for a token that is ruled out.
  __device__ float weight_of(int token) const {
    const float logit = logits_[token];
    if (logit < least_logit_) return 0;
    const float weight = weight_for(logit);
    return weight >= least_ ? weight : 0;
  }

  __device__ void raise_least(float least) {
    least_ = fmaxf(least_, least);
    // With room for rounding, in the logarithm and in the sum.
    const float below = sampling_.temperature * (logf(least_) - 1e-2F);
    least_logit_ = highest_ + below - 1e-6F * fabsf(highest_);
  }

  // The bits of a weight order as the weight does.
  template <typename MassOf>
  __device__ void keep_heaviest(Mass wanted, MassOf mass_of) {
    const auto item_at = [&](int token) {
      const float weight = weight_of(token);
      return RadixItem<Mass>{__float_as_uint(weight), mass_of(weight)};
    };
    const uint64_t bits =
        radix_select(count_, item_at, wanted, 32, shared_memory<SampleRoom>().radix);
    raise_least(__uint_as_float(static_cast<uint32_t>(bits)));
  }

  // At least top_k tokens reach the best of the part that ranks there.
  __device__ void keep_top_k(const PartSurvey* surveys, int num_parts) {
    float bound = 0;
    for (int part = thread_index(); part < num_parts; part += block_size()) {
      int rank = 0;
      for (int other = 0; other < num_parts; ++other)
        rank += int{surveys[other].best >= surveys[part].best};
      if (rank == sampling_.top_k && surveys[part].best != 0)
        bound = weight_for(score_of(surveys[part].best));
    }
    raise_least(block_reduce(bound, Max(), reduce_room()));
    keep_heaviest(sampling_.top_k, [](float weight) { return Mass{weight > 0 ? 1U : 0U}; });
  }

  __device__ void keep_top_p() {
    const auto mass_of = [](float weight) { return static_cast<Mass>(weight * kMassOfOne); };
    Mass total = 0;
    for_each_item(
        count_, [&](int token) { return weight_of(token); },
        [&](int /*token*/, float weight) { total += mass_of(weight); });
    const auto sum = static_cast<double>(block_reduce(total, Add(), reduce_room()));
    // Lighter tokens than this, all together, weigh half of what is to be left out at most.
    raise_least(static_cast<float>((1 - sampling_.top_p) * sum / kMassOfOne / 2 / count_));
    keep_heaviest(Max()(static_cast<Mass>(sampling_.top_p * sum), Mass{1}), mass_of);
  }

  const Sampling sampling_;
  const float* logits_;
  const int count_;
  const float highest_;
  float least_ = 0;                     // of the weights that pass the filters
  float least_logit_ = kMinusInfinity;  // no lower one has such a weight
};

__device__ Token choose(const SampleLaunch& p, const SampleRow& row, const PartSurvey* surveys) {
  RankedCandidate ranked = 0;
  for (int part = thread_index(); part < p.num_parts; part += block_size())
    ranked = Max()(ranked, surveys[part].best);
  const Token best = position_of(block_reduce(ranked, Max(), reduce_room()));
  if (!(row.sampling.temperature > 0)) return best;
  const float* logits = row.is_edited() ? p.edited + blockIdx.x * p.args.num_tokens
                                        : row_of(p.args.logits, blockIdx.x);
  return Draw(p, row, logits, best).run(row, best);
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    sample_kernel(const __grid_constant__ SampleLaunch p) {
  take_turn();
  const SampleArgs& args = p.args;
  const SampleRow row = args.rows.address()[blockIdx.x];
  const float* logits = row_of(args.logits, blockIdx.x);
  const PartSurvey* surveys = p.surveys + int64_t{blockIdx.x} * p.num_parts;
  Sampled& result = args.results.address()[blockIdx.x];
  const Token token = row.given >= 0 ? row.given : choose(p, row, surveys);
  RankedCandidate ranked = UINT64_MAX;
  const float lse =
      row.sampling.logprobs
          ? log_sum_exp(
                p.num_parts, [&](int part) { return surveys[part].lse; }, reduce_room())
          : logits[token];
  int num_top = 0;
  for (; row.sampling.logprobs && num_top < row.sampling.num_top_logprobs &&
         num_top < args.num_tokens;
       ++num_top) {
    ranked = best_below(logits, 0, static_cast<int>(args.num_tokens), ranked, reduce_room());
    if (thread_index() == 0)
      result.top[num_top] = {position_of(ranked), logits[position_of(ranked)] - lse};
  }
  if (thread_index() != 0) return;
  result.chosen = {token, logits[token] - lse};
  result.num_top = num_top;
}

}  // namespace

void sample(const Context& context, const SampleArgs& args) {
  const int64_t num_rows = args.logits.count;
  const int64_t num_parts = ceil_div(args.num_logits, kPartTokens);
  auto* surveys = context.scratch_for<PartSurvey>(
      num_rows *
      (num_parts + ceil_div(args.num_tokens * int64_t{sizeof(float)}, sizeof(PartSurvey))));
  const SampleLaunch p{args, static_cast<int>(num_parts), surveys,
                       reinterpret_cast<float*>(surveys + num_rows * num_parts)};
  const int64_t threads = round_up(ceil_div(args.num_logits, 4), kWarpSize);
  launch_early(context, survey_kernel, {num_rows, num_parts},
               std::min<int64_t>(threads, kPartThreads), sizeof(SampleRoom), p);
  launch_early(context, sample_kernel, {num_rows}, std::min<int64_t>(threads, kMaxThreads),
               sizeof(SampleRoom), p);
}

}  // namespace sfi::cuda
