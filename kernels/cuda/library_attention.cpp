#include "kernels/cuda/library_attention.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "common/random.h"

namespace sfi::cuda {
namespace {

// A call should have about four of the library's tiles of 128 queries for each multiprocessor.
int batch_for(const HeadShape& heads, int num_multiprocessors) {
  const int tiles_per_entry = heads.num_heads * kPageTokens / 128;
  return std::max(4 * num_multiprocessors / tiles_per_entry, 2);
}

// Splitting each run's pages makes the last call a full one. Each split costs a copy of the queries
// and of the results, which is worth it only over many pages.
int count_splits(const AttentionBounds& bounds, int batch) {
  const int wanted = batch / std::gcd(bounds.num_runs, batch);
  return std::max(std::clamp(bounds.group_pages / (4 * bounds.num_runs), 1, wanted),
                  static_cast<int>(ceil_div(bounds.group_pages, LibraryShape::kTablePages)));
}

// Two runs, the second of them short, over pages in reverse order of which the last is not full.
class Trial {
 public:
  Trial(Device& device, const Context& context, const LibraryShape& shape)
      : device_(device), context_(context) {
    constexpr int32_t kRows = kPageTokens + 37, kLength = 4 * kPageTokens - 11, kPages = 4;
    const HeadShape& heads = shape.heads;
    std::vector<AttentionPage> pages;
    for (int32_t first = 0; first < kLength; first += kPageTokens) {
      pages.push_back({(kPages - 1 - std::ssize(pages)) * shape.block_size(), first,
                       std::min(kPageTokens, kLength - first)});
    }
    std::vector<AttentionRow> rows(kRows);
    for (int32_t i = 0; i < kRows; ++i) rows[i] = {i * heads.query_size(), i, kLength - kRows + i};
    std::vector<float> queries(kRows * heads.query_size());
    for (size_t i = 0; i < queries.size(); ++i)  // large, so that each attends to a few tokens
      queries[i] = static_cast<float>(10 * random_unit(1, i) - 5);
    fill_with_noise(context, kv_.resize(kPages * shape.block_size()));
    const AttentionGroup group{0, kRows, 0, kPages};
    args_ = {.heads = heads,
             .queries = queries_.assign(queries),
             .kv = kv_.span(),
             .groups = groups_.assign({group}),
             .rows = rows_.assign(rows),
             .pages = pages_.assign(pages),
             .bounds = {kRows, kPages, group.num_runs()},
             .partials = partials_.assign(std::vector<float>(kRows * partial_size(heads))),
             .scale = 0.9F * heads.usual_scale()};
  }

  std::vector<float> run(LibraryAttention* library) {
    Context context = context_;
    context.library = library;
    attend(context, args_);
    return download(device_, args_.partials);
  }

 private:
  Device& device_;
  const Context& context_;
  DeviceArray<float> queries_{device_}, partials_{device_};
  DeviceArray<Bf16> kv_{device_};
  DeviceArray<AttentionGroup> groups_{device_};
  DeviceArray<AttentionRow> rows_{device_};
  DeviceArray<AttentionPage> pages_{device_};
  AttentionArgs args_;
};

}  // namespace

LibraryWork LibraryAttention::start(const Context& context, const AttentionArgs& args) {
  if (args.bounds.num_runs == 0 || args.bounds.group_pages < 2) return {};
  LibraryWork work{shape_, count_splits(args.bounds, shape_.batch)};
  const int64_t num_entries =
      round_up(int64_t{args.bounds.num_runs} * work.num_splits, shape_.batch);
  const int64_t num_calls = num_entries / shape_.batch;
  const int64_t entry_size = shape_.entry_queries() * shape_.heads.head_dim;
  // The first pass only adds up the sizes.
  for (DeviceBytes memory; work.entries.lse == nullptr;) {
    int64_t used = 0;
    const auto place = [&]<typename T>(T*& array, int64_t count) {
      if (!memory.empty()) array = memory.subspan(used).as<T>().address();
      used += round_up(count * int64_t{sizeof(T)}, 256);
    };
    place(work.first_runs, args.groups.size());
    place(work.runs, num_entries);
    place(work.entries.num_queries, num_calls * shape_.lengths_size());
    place(work.entries.num_tokens, num_calls * shape_.lengths_size());
    place(work.entries.tables, num_entries * LibraryShape::kTablePages);
    place(work.entries.queries, num_entries * entry_size);
    place(work.entries.outputs, num_entries * entry_size);
    place(work.entries.lse, num_entries * shape_.entry_queries());
    memory = memory_.resize(used);
  }
  list_entries(context, args, work, num_entries);
  const LibraryEntries& all = work.entries;
  for (int64_t first = 0; first < num_entries; first += shape_.batch) {
    back_end_->attend(
        {all.num_queries + shape_.length_index(first), all.num_tokens + shape_.length_index(first),
         all.tables + first * LibraryShape::kTablePages, all.queries + first * entry_size,
         all.outputs + first * entry_size, all.lse + first * shape_.entry_queries()},
        args.kv.address(), args.scale);
  }
  return work;
}

std::unique_ptr<LibraryAttention> open_library_attention(Device& device, const Context& context,
                                                         const HeadShape& heads) {
  constexpr float kTolerance =
      0.03F;  // both round their weights to bf16, and the library its output
  const LibraryShape shape{heads, batch_for(heads, context.num_multiprocessors)};
  auto library =
      std::make_unique<LibraryAttention>(device, shape, open_cudnn(device, context.stream, shape));
  Trial trial(device, context, shape);
  const std::vector<float> actual = trial.run(library.get());
  if (!std::ranges::equal(actual, trial.run(nullptr),
                          [](float a, float b) { return std::abs(a - b) <= kTolerance; })) {
    throw LibraryError(fmt::format("{} gives other results on this GPU", library->name()));
  }
  return library;
}

}  // namespace sfi::cuda
