// Turns an attention call's tables into a library's: see library_attention.h.
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/library_attention.h"

namespace sfi::cuda {
namespace {

struct EntriesLaunch {
  AttentionArgs args;
  LibraryWork work;
};

// The group's leading pages that are full, and that every row of the run sees whole. A run with a
// row that selects has none, since a library gives no logits.
__device__ int count_unmasked_pages(const EntriesLaunch& p, const AttentionGroup& group,
                                    const LibraryRun& run) {
  auto& room = shared_memory<ReduceRoom>();
  int32_t position = INT32_MAX;
  if (thread_index() < run.num_rows) {
    const AttentionRow& row = p.args.rows.address()[run.first_row + thread_index()];
    position = row.evidence.offset >= 0 ? -1 : row.position;
  }
  position = block_reduce(position, Min(), room);
  int count = group.num_pages;
  for (int index = thread_index(); index < count; index += block_size()) {
    const AttentionPage& page = p.args.pages.address()[group.first_page + index];
    if (page.num_tokens < kPageTokens || page.first_position + (kPageTokens - 1) > position ||
        page.offset % p.work.shape.block_size() != 0) {
      count = index;
    }
  }
  return block_reduce(count, Min(), room);
}

// A block for each entry, with a thread for each row of its run.
__global__ void entries_kernel(const __grid_constant__ EntriesLaunch p) {
  const LibraryWork& work = p.work;
  const auto entry = static_cast<int>(blockIdx.x);
  const int run_index = entry / work.num_splits;
  const int split = entry % work.num_splits;
  AttentionGroup group{};  // stays empty past the last run
  LibraryRun run{};
  for (int index = 0, first_run = 0; index < p.args.groups.size(); ++index) {
    const AttentionGroup& each = p.args.groups.address()[index];
    if (entry == 0 && thread_index() == 0) work.first_runs[index] = first_run;
    if (run_index >= first_run && run_index < first_run + each.num_runs()) {
      const int skipped = (run_index - first_run) * kPageTokens;
      group = each;
      run = {each.first_row + skipped, Min()(each.num_rows - skipped, kPageTokens)};
    }
    first_run += each.num_runs();
  }
  run.num_pages = count_unmasked_pages(p, group, run);
  const int first = run.num_pages * split / work.num_splits;
  const int count = run.num_pages * (split + 1) / work.num_splits - first;
  const AttentionPage* pages = p.args.pages.address() + group.first_page + first;
  for (int index = thread_index(); index < LibraryShape::kTablePages; index += block_size()) {
    work.entries.tables[int64_t{entry} * LibraryShape::kTablePages + index] =
        index < count ? static_cast<int32_t>(pages[index].offset / work.shape.block_size()) : 0;
  }
  if (thread_index() != 0) return;
  if (split == 0) work.runs[run_index] = run;
  work.entries.num_tokens[work.shape.length_index(entry)] = count * kPageTokens;
  work.entries.num_queries[work.shape.length_index(entry)] =
      count > 0 ? run.num_rows * p.args.heads.group_size() : 0;
}

// The grid is [rows of a run][runs]. Rows past a run's end become zeros.
__global__ void queries_kernel(const __grid_constant__ EntriesLaunch p) {
  const LibraryWork& work = p.work;
  const HeadShape& heads = p.args.heads;
  const auto row = static_cast<int>(blockIdx.x);
  const LibraryRun run = work.runs[blockIdx.y];
  if (run.num_pages == 0) return;
  const int group_floats = heads.group_size() * heads.head_dim;
  for (int at = 4 * thread_index(); at < heads.query_size(); at += 4 * block_size()) {
    float4 values{};
    if (row < run.num_rows) {
      values = *reinterpret_cast<const float4*>(
          p.args.queries.address() + p.args.rows.address()[run.first_row + row].query_offset + at);
    }
    const int within = (at / group_floats * kPageTokens + row) * group_floats + at % group_floats;
    for (int split = 0; split < work.num_splits; ++split) {
      const int64_t entry = int64_t{blockIdx.y} * work.num_splits + split;
      *reinterpret_cast<uint2*>(work.entries.queries +
                                entry * work.shape.entry_queries() * heads.head_dim + within) = {
          pack_bf16(values.x, values.y), pack_bf16(values.z, values.w)};
    }
  }
}

}  // namespace

void list_entries(const Context& context, const AttentionArgs& args, const LibraryWork& work,
                  int64_t num_entries) {
  const EntriesLaunch p{args, work};
  launch(context, entries_kernel, {num_entries}, kPageTokens, sizeof(ReduceRoom), p);
  launch(context, queries_kernel, {kPageTokens, args.bounds.num_runs},
         std::min<int64_t>(round_up(args.heads.query_size() / 4, kWarpSize), 256), 0, p);
}

}  // namespace sfi::cuda
