// Sampling over one member's part of the vocabulary. Each stage has a block for each row.
#include "kernels/cuda/sampling.cuh"

namespace sfi::cuda {
namespace {

constexpr int kMaxThreads = 1024;

struct ShareRoom {
  Cutoff::Mass bins[Cutoff::kBins];
  ReduceRoom reduce;
};

__device__ ReduceRoom& reduce_room() { return shared_memory<ShareRoom>().reduce; }

__device__ const float* edited_logits(const SampleShareArgs& args, const SampleRow& row) {
  return row.is_edited() ? args.weights_of(blockIdx.x) : row_of(args.logits, blockIdx.x);
}

__device__ void offer(const SampleShareArgs& args, Token token, double merit) {
  if (thread_index() != 0) return;
  ShareSample& own = args.sample_of(args.member, blockIdx.x);
  own.merit = merit;
  own.token = token;
  own.logit = row_of(args.logits, blockIdx.x)[token - args.first_token];
}

__device__ void add_logprobs(const SampleShareArgs& args, const SampleRow& row) {
  const float* logits = row_of(args.logits, blockIdx.x);
  ShareSample& own = args.sample_of(args.member, blockIdx.x);
  const float lse = log_sum_exp(
      static_cast<int>(args.logits.stride), [&](int i) { return logits[i]; }, reduce_room());
  const int num_top = Min()(row.sampling.num_top_logprobs, args.num_tokens);
  RankedCandidate ranked = UINT64_MAX;
  for (int i = 0; i < num_top; ++i) {
    ranked = best_below(logits, 0, args.num_tokens, ranked, reduce_room());
    if (thread_index() == 0)
      own.top[i] = {args.first_token + position_of(ranked), logits[position_of(ranked)]};
  }
  if (thread_index() != 0) return;
  own.lse = lse;
  own.num_top = num_top;
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    survey_share_kernel(const __grid_constant__ SampleShareArgs args) {
  const SampleRow row = args.rows.address()[blockIdx.x];
  if (row.sampling.logprobs) add_logprobs(args, row);
  if (args.has_token(row.given)) {
    offer(args, row.given, 0);
  } else if (row.given >= 0 || args.num_tokens == 0) {
    offer(args, args.first_token, kMinusInfinity);
  } else {
    if (row.is_edited()) {
      edit_logits(args, row, args.first_token, args.num_tokens, row_of(args.logits, blockIdx.x),
                  args.weights_of(blockIdx.x));
    }
    const RankedCandidate best =
        best_below(edited_logits(args, row), 0, args.num_tokens, UINT64_MAX, reduce_room());
    offer(args, args.first_token + position_of(best), score_of(best));
  }
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    weigh_share_kernel(const __grid_constant__ SampleShareArgs args) {
  const SampleRow row = args.rows.address()[blockIdx.x];
  if (!row.draws()) return;
  const auto highest =
      static_cast<float>(args.sample_of(args.best_member(blockIdx.x), blockIdx.x).merit);
  const float* logits = edited_logits(args, row);
  float* weights = args.weights_of(blockIdx.x);
  for (int i = thread_index(); i < args.num_tokens; i += block_size())
    weights[i] = fmaxf(expf((logits[i] - highest) / row.sampling.temperature), 0);  // 0 for NaN
  if (thread_index() == 0) args.cutoffs.address()[blockIdx.x] = {};
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    count_share_kernel(const __grid_constant__ SampleShareArgs args) {
  if (!Cutoff::takes_pass(args.rows.address()[blockIdx.x], args.pass)) return;
  Cutoff::Mass* bins = shared_memory<ShareRoom>().bins;
  for (int bin = thread_index(); bin < Cutoff::kBins; bin += block_size()) bins[bin] = 0;
  __syncthreads();
  const Cutoff cutoff = args.cutoffs.address()[blockIdx.x];
  const float* weights = args.weights_of(blockIdx.x);
  // Most weights share their first byte, so a thread adds up a run in one bin before it touches it.
  int run_bin = 0;
  Cutoff::Mass run = 0;
  for_each_item(
      args.num_tokens, [&](int i) { return weights[i]; },
      [&](int /*index*/, float weight) {
        const int bin = cutoff.bin_of(weight, args.pass);
        if (bin < 0) return;
        if (bin != run_bin && run != 0) {
          atomicAdd(&bins[run_bin], run);
          run = 0;
        }
        run_bin = bin;
        run += Cutoff::mass_of(weight, args.pass);
      });
  if (run != 0) atomicAdd(&bins[run_bin], run);
  __syncthreads();
  for (int bin = thread_index(); bin < Cutoff::kBins; bin += block_size())
    args.bins_of(args.member, blockIdx.x)[bin] = bins[bin];
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    narrow_share_kernel(const __grid_constant__ SampleShareArgs args) {
  const SampleRow row = args.rows.address()[blockIdx.x];
  if (!Cutoff::takes_pass(row, args.pass)) return;
  Cutoff::Mass* bins = shared_memory<ShareRoom>().bins;
  for (int bin = thread_index(); bin < Cutoff::kBins; bin += block_size()) {
    Cutoff::Mass sum = 0;
    for (int member = 0; member < args.num_members(); ++member)
      sum += args.bins_of(member, blockIdx.x)[bin];
    bins[bin] = sum;
  }
  __syncthreads();
  if (thread_index() != 0) return;
  Cutoff cutoff = args.cutoffs.address()[blockIdx.x];
  cutoff.narrow(row.sampling, args.pass, bins);
  args.cutoffs.address()[blockIdx.x] = cutoff;
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    draw_share_kernel(const __grid_constant__ SampleShareArgs args) {
  const SampleRow row = args.rows.address()[blockIdx.x];
  if (!row.draws()) return;
  const float* weights = args.weights_of(blockIdx.x);
  const float least =
      fmaxf(__uint_as_float(args.cutoffs.address()[blockIdx.x].least), row.sampling.min_p);
  const bool has_likeliest = args.best_member(blockIdx.x) == args.member;
  const RaceWinner winner = run_race(
      row, args.first_token, args.num_tokens,
      [&](int i) { return weights[i] >= least ? weights[i] : 0; },
      {args.sample_of(args.member, blockIdx.x).token}, reduce_room());
  offer(args, winner.token,
        winner.has_run() || has_likeliest ? -winner.time : double{kMinusInfinity});
}

}  // namespace

void sample_share(const Context& context, const SampleShareArgs& args) {
  constexpr std::array kKernels{survey_share_kernel, weigh_share_kernel, count_share_kernel,
                                narrow_share_kernel, draw_share_kernel};
  const int64_t threads = args.stage == SampleStage::narrow
                              ? Cutoff::kBins
                              : round_up(ceil_div(args.logits.stride, 4), kWarpSize);
  launch(context, kKernels.at(static_cast<size_t>(args.stage)), {args.logits.count},
         std::min<int64_t>(threads, kMaxThreads), sizeof(ShareRoom), args);
}

}  // namespace sfi::cuda
