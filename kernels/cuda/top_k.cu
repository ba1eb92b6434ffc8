// The best candidates of each list, by radix select.
#include "kernels/cuda/radix_select.cuh"

namespace sfi::cuda {
namespace {

__device__ void pad_with_zeros(RankedCandidate* best, int count, int32_t budget) {
  for (int i = count + thread_index(); i < budget; i += block_size()) best[i] = 0;
}

struct PartsLaunch {
  SelectorArgs args;
  int part_pages;
  RankedCandidate* best;  // [lists][parts][budget]
};

// The grid is [lists][parts of a list].
__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    best_of_part_kernel(const __grid_constant__ PartsLaunch p) {
  const SelectorArgs& args = p.args;
  const int first_page = static_cast<int>(blockIdx.y) * p.part_pages;
  const int num_pages = Min()(static_cast<int>(args.pages.size()) - first_page, p.part_pages);
  const float* scores = evidence_lines(args, blockIdx.x, first_page);
  const AttentionPage* pages = args.pages.address() + first_page;
  const auto candidate_at = [&](int i) -> RankedCandidate {
    const AttentionPage& page = pages[i / kPageTokens];
    const int token = i % kPageTokens;
    const float score = scores[i / kPageTokens * args.page_stride() + token];
    const int32_t position = page.first_position + token;
    const bool is_candidate = (token < page.num_tokens) & (position >= args.first_candidate) &
                              (position < args.end_candidate);
    return is_candidate ? rank_candidate(score, position) : 0;
  };
  RankedCandidate* best = p.best + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * args.budget;
  const int count = keep_best(num_pages * kPageTokens, candidate_at, args.budget, best,
                              shared_memory<KeepRoom>());
  pad_with_zeros(best, count, args.budget);
}

struct ListsLaunch {
  const RankedCandidate* of_parts;
  int list_size;
  int32_t budget;
  RankedCandidate* best;
};

__global__ void __launch_bounds__(kMaxKeepThreads, 2) best_of_list_kernel(ListsLaunch p) {
  const RankedCandidate* all = p.of_parts + int64_t{blockIdx.x} * p.list_size;
  RankedCandidate* best = p.best + int64_t{blockIdx.x} * p.budget;
  const int count = keep_best(
      p.list_size, [&](int i) { return all[i]; }, p.budget, best, shared_memory<KeepRoom>());
  pad_with_zeros(best, count, p.budget);
}

struct PickLaunch {
  PickArgs args;
  int num_runs;
  RankedCandidate* kept;  // [lists][budget]
  int* run_ends;          // [lists][runs], in `kept`
};

// A block for each list. What is kept of each rank's run is in order of position, so a candidate's
// place in the result is the number that come before it in all of the runs.
__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    pick_kernel(const __grid_constant__ PickLaunch p) {
  const int64_t list = blockIdx.x;
  const int32_t budget = p.args.budget;
  const auto candidate_at = [&](int i) {
    return p.args.best.address()[(i / budget * p.args.num_lists + list) * budget + i % budget];
  };
  auto& room = shared_memory<KeepRoom>();
  const RankedCandidate least = least_kept(p.num_runs * budget, candidate_at, budget, room);
  RankedCandidate* kept = p.kept + list * budget;
  int* run_ends = p.run_ends + list * p.num_runs;
  int count = 0;
  for (int run = 0; run < p.num_runs; ++run) {
    count += keep_from(
        least, budget, [&](int i) { return candidate_at(run * budget + i); }, kept + count, room);
    if (thread_index() == 0) run_ends[run] = count;
  }
  __syncthreads();
  for (int i = thread_index(); i < count; i += block_size()) {
    int place = 0;
    for (int run = 0, begin = 0; run < p.num_runs; begin = run_ends[run++])
      place += count_before(kept + begin, run_ends[run] - begin, position_of(kept[i]));
    p.args.selected.address()[list * budget + place] = kept[i];
  }
}

}  // namespace

// A long list is cut into parts, each of many times the budget, so that more blocks have work.
void find_best_candidates(const Context& context, const SelectorArgs& args,
                          DeviceSpan<RankedCandidate> best) {
  const int64_t part_pages = std::max<int64_t>(ceil_div(int64_t{8} * args.budget, kPageTokens), 64);
  const int64_t num_parts = std::max<int64_t>(ceil_div(args.pages.size(), part_pages), 1);
  RankedCandidate* of_parts = num_parts == 1
                                  ? best.address()
                                  : context.scratch_for<RankedCandidate>(best.size() * num_parts);
  launch(context, best_of_part_kernel, {args.num_lists(), num_parts},
         threads_to_keep(std::min(args.pages.size(), part_pages) * kPageTokens), sizeof(KeepRoom),
         {args, static_cast<int>(part_pages), of_parts});
  if (num_parts == 1) return;
  launch(context, best_of_list_kernel, {args.num_lists()}, threads_to_keep(num_parts * args.budget),
         sizeof(KeepRoom),
         {of_parts, static_cast<int>(num_parts * args.budget), args.budget, best.address()});
}

void pick_candidates(const Context& context, const PickArgs& args) {
  const int64_t num_runs = args.best.size() / args.selected.size();
  auto* kept =
      context.scratch_for<RankedCandidate>(args.selected.size() + args.num_lists * num_runs);
  launch(context, pick_kernel, {args.num_lists}, threads_to_keep(num_runs * args.budget),
         sizeof(KeepRoom),
         {args, static_cast<int>(num_runs), kept,
          reinterpret_cast<int*>(kept + args.selected.size())});
}

}  // namespace sfi::cuda
