// The Selector's scores. Sums go through a second kernel instead of atomics, so that their order is
// fixed.
#include "kernels/cuda/block.cuh"

namespace sfi::cuda {
namespace {

constexpr int64_t kPagesPerBlock = 16;
constexpr int kFinishThreads = 128;
constexpr auto kEpsilon = static_cast<float>(kSelectorEpsilon);

int64_t num_parts(const SelectorArgs& args) { return ceil_div(args.pages.size(), kPagesPerBlock); }

// In the first two stages a thread takes four neighbouring tokens, in each of four pages.
constexpr int kQuadTokens = 4;
constexpr int kPageThreads = kPageTokens / kQuadTokens;
constexpr int kThreadQuads = 4;
constexpr int kPartThreads = kPagesPerBlock / kThreadQuads * kPageThreads;

struct alignas(16) Quad {
  float values[kQuadTokens];
};

struct QuadPlace {
  float* first_line = nullptr;  // null past the last page
  int32_t position = 0;
  int begin = 0, end = 0;  // of its tokens that are candidates

  __device__ QuadPlace(const SelectorArgs& args, int64_t list, int quad) {
    const int64_t page = blockIdx.y * kPagesPerBlock + quad * (kPartThreads / kPageThreads) +
                         thread_index() / kPageThreads;
    if (page >= args.pages.size()) return;
    const int token = thread_index() % kPageThreads * kQuadTokens;
    const CandidateRange range(args, args.pages.address()[page]);
    first_line = evidence_lines(args, list, page) + token;
    position = args.pages.address()[page].first_position + token;
    begin = range.begin - token;
    end = range.end - token;
  }

  __device__ bool holds(int i) const { return i >= begin && i < end; }
  __device__ Quad& line(int64_t index) const {
    return *reinterpret_cast<Quad*>(first_line + index * kPageTokens);
  }
};

struct SumLaunch {
  SelectorArgs args;
  int64_t num_parts;
  float* parts;  // [lines][num_parts]
  float* lse;
};

// The grid is [lines][parts].
__global__ void sum_logits_kernel(const __grid_constant__ SumLaunch p) {
  float logits[kThreadQuads * kQuadTokens];
  float highest = kLowest;
  SFI_UNROLL
  for (int quad = 0; quad < kThreadQuads; ++quad) {
    const QuadPlace place(p.args, blockIdx.x / p.args.num_rows, quad);
    const Quad loaded =
        place.first_line != nullptr ? place.line(blockIdx.x % p.args.num_rows) : Quad{};
    SFI_UNROLL
    for (int i = 0; i < kQuadTokens; ++i)
      logits[quad * kQuadTokens + i] = place.holds(i) ? loaded.values[i] : kMinusInfinity;
  }
  SFI_UNROLL
  for (const float logit : logits) highest = fmaxf(highest, logit);
  auto& room = shared_memory<ReduceRoom>();
  const float top = block_reduce(highest, Max(), room);
  float sum = 0;
  SFI_UNROLL
  for (const float logit : logits) sum += quick_exp(logit - top);
  sum = block_reduce(sum, Add(), room);
  if (thread_index() == 0) p.parts[blockIdx.x * p.num_parts + blockIdx.y] = top + logf(sum);
}

__global__ void finish_lse_kernel(const __grid_constant__ SumLaunch p) {
  const int64_t line = global_index();
  if (line >= p.args.num_lists() * p.args.num_rows) return;
  float total = kMinusInfinity;
  for (int64_t part = 0; part < p.num_parts; ++part)
    total = log_add(total, p.parts[line * p.num_parts + part]);
  p.lse[line] = total;
}

struct WeighLaunch {
  SelectorArgs args;
  DeviceSpan<const float> all_lse;
  int64_t num_parts;
  SelectorSums* parts;  // [lists][num_parts]
  SelectorSums* sums;
};

struct WeighRoom {
  ReduceRoom reduce;
  float lse[1];  // one for each row
};

__device__ Quad power_mean(const QuadPlace& place, const float* lse, int num_rows, float alpha) {
  // Large powers of small probabilities underflow, so the largest is taken out first.
  Quad highest{};
  for (int row = 0; row < num_rows && alpha != 1; ++row) {
    const Quad logits = place.line(row);
    SFI_UNROLL
    for (int i = 0; i < kQuadTokens; ++i)
      highest.values[i] =
          fmaxf(row == 0 ? kLowest : highest.values[i], logits.values[i] - lse[row]);
  }
  Quad means{};
  SFI_UNROLL_4
  for (int row = 0; row < num_rows; ++row) {
    const Quad logits = place.line(row);
    SFI_UNROLL
    for (int i = 0; i < kQuadTokens; ++i)
      means.values[i] += quick_exp(alpha * (logits.values[i] - lse[row] - highest.values[i]));
  }
  SFI_UNROLL
  for (int i = 0; i < kQuadTokens; ++i) {
    const float mean = means.values[i] / static_cast<float>(num_rows);
    means.values[i] = alpha == 1 ? mean : expf(highest.values[i] + logf(mean) / alpha);
  }
  return means;
}

__device__ float prior(const SelectorArgs& args, int32_t position, float squared_norm) {
  const int32_t last = Max()(args.end_candidate - args.first_candidate - 1, 1);
  const int32_t index = position - args.first_candidate;
  const float u = static_cast<float>(index) / static_cast<float>(last);
  const float rest = fmaxf(static_cast<float>(last - index) / static_cast<float>(last), kEpsilon);
  const float exponent = static_cast<float>(kPriorTail) * logf(rest) -
                         static_cast<float>(kPriorDecay) * powf(u, static_cast<float>(kPriorShape));
  return expf(static_cast<float>(kPriorWeight) * exponent) /
         sqrtf(fmaxf(sqrtf(squared_norm), kEpsilon));
}

// The grid is [lists][parts]. The evidence replaces the first line, and the prior the norms.
__global__ void weigh_kernel(const __grid_constant__ WeighLaunch p) {
  const SelectorArgs& args = p.args;
  const int64_t list = blockIdx.x;
  auto& room = shared_memory<WeighRoom>();
  float* lse = room.lse;
  for (int row = thread_index(); row < args.num_rows; row += block_size()) {
    float total = kMinusInfinity;
    for (int64_t i = list * args.num_rows + row; i < p.all_lse.size();
         i += args.num_lists() * args.num_rows) {
      total = log_add(total, p.all_lse.address()[i]);
    }
    lse[row] = total;
  }
  __syncthreads();

  float sums[5] = {};
  for (int quad = 0; quad < kThreadQuads; ++quad) {
    const QuadPlace place(args, list, quad);
    if (place.first_line == nullptr) break;
    const Quad evidence = power_mean(place, lse, args.num_rows, args.options.alpha);
    Quad priors = args.options.has_prior() ? place.line(args.num_rows) : Quad{};
    SFI_UNROLL
    for (int i = 0; i < kQuadTokens; ++i) {
      if (!place.holds(i)) continue;
      const float f = evidence.values[i];
      float& r = priors.values[i];
      if (args.options.has_prior()) r = prior(args, place.position + i, r);
      sums[0] += f;
      sums[1] += r;
      sums[2] += f * f;
      sums[3] += f * r;
      sums[4] += r * r;
    }
    place.line(0) = evidence;
    if (args.options.has_prior()) place.line(args.num_rows) = priors;
  }
  SFI_UNROLL
  for (float& sum : sums) sum = block_reduce(sum, Add(), room.reduce);
  if (thread_index() == 0)
    p.parts[list * p.num_parts + blockIdx.y] = {sums[0], sums[1], sums[2], sums[3], sums[4]};
}

__global__ void finish_sums_kernel(const __grid_constant__ WeighLaunch p) {
  const int64_t list = global_index();
  if (list >= p.args.num_lists()) return;
  SelectorSums total;
  for (int64_t part = 0; part < p.num_parts; ++part) total += p.parts[list * p.num_parts + part];
  p.sums[list] = total;
}

struct ScoreLaunch {
  SelectorArgs args;
  DeviceSpan<const SelectorSums> all_sums;
  Mixture* mixtures;           // [lists]
  float* head_sums = nullptr;  // if set, it is written and exclusivity is left for later
};

__global__ void mixture_kernel(const __grid_constant__ ScoreLaunch p) {
  const int64_t list = global_index();
  if (list < p.args.num_lists()) p.mixtures[list] = mixture_of(p.args, p.all_sums, list);
}

struct ScoreRoom {
  float scores[kPageTokens];
};

// In these two, `scores` is the first head's score of this thread's candidate.
__device__ float sum_over_heads(const SelectorArgs& args, const float* scores) {
  const float coldness = 1 / args.options.exclusivity_temperature;
  float highest = kLowest;
  for (int head = 0; head < args.num_kv_heads; ++head)
    highest = fmaxf(highest, scores[head * args.head_stride()]);
  float sum = 0;
  for (int head = 0; head < args.num_kv_heads; ++head)
    sum += expf((scores[head * args.head_stride()] - highest) * coldness);
  return highest * coldness + logf(sum);
}

__device__ void push_apart(const SelectorArgs& args, float* scores, float head_sum) {
  const float coldness = 1 / args.options.exclusivity_temperature;
  for (int head = 0; head < args.num_kv_heads; ++head) {
    float& score = scores[head * args.head_stride()];
    score += args.options.exclusivity * fmaxf(score * coldness - head_sum, logf(kEpsilon));
  }
}

__device__ float fused_score(const Mixture& mixture, float evidence, float prior) {
  const float mixed =
      static_cast<float>(mixture.evidence) * evidence + static_cast<float>(mixture.prior) * prior;
  return logf(fmaxf(mixed, static_cast<float>(kLeastMixture)));
}

// For the usual options. The grid is [lists][parts].
__global__ void score_by_evidence_kernel(const __grid_constant__ ScoreLaunch p) {
  for (int quad = 0; quad < kThreadQuads; ++quad) {
    const QuadPlace place(p.args, blockIdx.x, quad);
    if (place.first_line == nullptr) break;
    Quad scores = place.line(0);
    SFI_UNROLL
    for (float& score : scores.values) score = fused_score(p.mixtures[blockIdx.x], score, 0);
    place.line(0) = scores;
  }
}

// The grid is [pages][layers]: fusion, Soft-NMS and exclusivity are all local to a page.
__global__ void score_kernel(const __grid_constant__ ScoreLaunch p) {
  const SelectorArgs& args = p.args;
  const int token = thread_index();
  const CandidateRange range(args, args.pages.address()[blockIdx.x]);
  const int64_t first_list = int64_t{blockIdx.y} * args.num_kv_heads;
  float* fused = shared_memory<ScoreRoom>().scores;
  for (int64_t list = first_list; list < first_list + args.num_kv_heads; ++list) {
    float* lines = evidence_lines(args, list, blockIdx.x) + token;
    if (range.holds(token)) {
      fused[token] = fused_score(p.mixtures[list], lines[0],
                                 args.options.has_prior() ? lines[args.num_rows * kPageTokens] : 0);
    }
    __syncthreads();
    if (range.holds(token)) {
      float best = fused[token];
      for (int other = Max()(range.begin, token - args.options.nms_radius);
           other < range.end && other <= token + args.options.nms_radius; ++other) {
        best = fmaxf(best, fused[other]);
      }
      lines[0] = fused[token] - args.options.nms * (best - fused[token]);
    }
    __syncthreads();
  }
  if (!range.holds(token)) return;
  float* scores = evidence_lines(args, first_list, blockIdx.x) + token;
  if (p.head_sums != nullptr) {
    p.head_sums[head_sum_index(args, blockIdx.y, blockIdx.x, token)] = sum_over_heads(args, scores);
  } else if (args.num_kv_heads >= kExclusivityMinHeads) {
    push_apart(args, scores, sum_over_heads(args, scores));
  }
}

struct ApartLaunch {
  SelectorArgs args;
  const float* head_sums;
  int64_t num_blocks, block_size;
};

// The grid is [pages][layers].
__global__ void apart_kernel(const __grid_constant__ ApartLaunch p) {
  const int token = thread_index();
  if (!CandidateRange(p.args, p.args.pages.address()[blockIdx.x]).holds(token)) return;
  const float* sums = p.head_sums + head_sum_index(p.args, blockIdx.y, blockIdx.x, token);
  float total = sums[0];
  for (int block = 1; block < p.num_blocks; ++block)
    total = log_add(total, sums[block * p.block_size]);
  const int64_t first_list = int64_t{blockIdx.y} * p.args.num_kv_heads;
  push_apart(p.args, evidence_lines(p.args, first_list, blockIdx.x) + token, total);
}

void write_scores(const Context& context, const SelectorArgs& args,
                  DeviceSpan<const SelectorSums> all_sums, DeviceSpan<float> head_sums) {
  const ScoreLaunch p{args, all_sums, context.scratch_for<Mixture>(args.num_lists()),
                      head_sums.address()};
  launch(context, mixture_kernel, {ceil_div(args.num_lists(), kFinishThreads)}, kFinishThreads, 0,
         p);
  if (args.options.ranks_by_evidence()) {
    launch(context, score_by_evidence_kernel, {args.num_lists(), num_parts(args)}, kPartThreads, 0,
           p);
  } else {
    launch(context, score_kernel, {args.pages.size(), args.num_layers}, kPageTokens,
           sizeof(ScoreRoom), p);
  }
}

}  // namespace

void sum_logits(const Context& context, const SumLogitsArgs& call) {
  const auto& [args, lse] = call;
  const SumLaunch p{args, num_parts(args), context.scratch_for<float>(lse.size() * num_parts(args)),
                    lse.address()};
  launch(context, sum_logits_kernel, {lse.size(), p.num_parts}, kPartThreads, sizeof(ReduceRoom),
         p);
  launch(context, finish_lse_kernel, {ceil_div(lse.size(), kFinishThreads)}, kFinishThreads, 0, p);
}

void weigh_candidates(const Context& context, const WeighArgs& call) {
  const auto& [args, all_lse, sums] = call;
  const WeighLaunch p{args, all_lse, num_parts(args),
                      context.scratch_for<SelectorSums>(sums.size() * num_parts(args)),
                      sums.address()};
  launch(context, weigh_kernel, {sums.size(), p.num_parts}, kPartThreads,
         sizeof(WeighRoom) + args.num_rows * sizeof(float), p);
  launch(context, finish_sums_kernel, {ceil_div(sums.size(), kFinishThreads)}, kFinishThreads, 0,
         p);
}

void score_candidates(const Context& context, const ScoreArgs& call) {
  write_scores(context, call.selector, call.all_sums, {});
  find_best_candidates(context, call.selector, call.best);
}

void sum_heads(const Context& context, const SumHeadsArgs& call) {
  write_scores(context, call.selector, call.all_sums, call.head_sums);
}

void score_apart(const Context& context, const ScoreApartArgs& call) {
  const SelectorArgs& args = call.selector;
  launch(context, apart_kernel, {args.pages.size(), args.num_layers}, kPageTokens, 0,
         {args, call.all_head_sums.address(), call.num_blocks,
          call.all_head_sums.size() / call.num_blocks});
  find_best_candidates(context, args, call.best);
}

}  // namespace sfi::cuda
