// Recall's threaded kernels.
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/cpu/cpu_device.h"
#include "kernels/keep_best.h"

namespace sfi::cpu {
namespace {

constexpr int32_t kMostScanPages = 256;  // so that their guesses stay in the cache

bool has_tuned_recall(const HeadShape& heads) {
  return heads.head_dim % kSizeMultiple == 0 && heads.head_dim <= kMostScannedChannels;
}

// Some pages of one task.
struct ScanPart {
  int64_t task;
  int32_t first_page, num_pages;
  std::vector<RankedCandidate> best;
};

// Each task is cut into as few equal parts as give all threads the same number.
std::vector<ScanPart> cut_scans(const RecallLayer& layer, int num_threads) {
  const int64_t multiple = num_threads / std::gcd(layer.num_tasks(), num_threads);
  std::vector<ScanPart> parts;
  for (int64_t task = 0; task < layer.num_tasks(); ++task) {
    const RecallRow& row = layer.row_of(task);
    if (row.count == 0) continue;
    const int64_t count = std::min<int64_t>(
        round_up(ceil_div(row.num_pages, kMostScanPages), multiple), row.num_pages);
    for (int64_t i = 0; i < count; ++i) {
      const auto first = static_cast<int32_t>(row.num_pages * i / count);
      parts.push_back({task, first, static_cast<int32_t>(row.num_pages * (i + 1) / count) - first});
    }
  }
  return parts;
}

void guess_logits(const VectorKernels& kernels, const ChooseRecalledArgs& args,
                  const ScanPart& part, float* guesses) {
  constexpr int32_t kRun = ChooseRecalledArgs::kRunPages;
  const RecallLayer& layer = args.layer;
  std::array<const Bf16*, kMostScanPages + ScanArgs::kPagesAhead> sketches;
  for (int32_t i = 0; i < part.num_pages + ScanArgs::kPagesAhead; ++i)
    sketches[i] = layer.sketch(part.task, part.first_page + std::min(i, part.num_pages - 1));
  for (int32_t done = 0; done < part.num_pages;) {
    const int32_t page = part.first_page + done;
    const int32_t count = std::min(kRun - page % kRun, part.num_pages - done);
    kernels.scan_sketch({layer.places.layout, &sketches[done], count,
                         args.spreads_of(part.task, page), args.queries_of(part.task),
                         args.lse_of(part.task), layer.heads.group_size(), args.scale,
                         guesses + int64_t{done} * kPageTokens});
    done += count;
  }
}

// The guesses are folded into a few times as many maxima as are wanted. At least `count` guesses
// reach the maximum that ranks there, and few more do.
void scan_part(const VectorKernels& kernels, const ChooseRecalledArgs& args, ScanPart& part,
               Scratch& scratch) {
  const RecallLayer& layer = args.layer;
  const RecallRow& row = layer.row_of(part.task);
  const int64_t size = int64_t{part.num_pages} * kPageTokens;
  const int64_t width = round_up(int64_t{2} * row.count, kPageTokens);
  float* guesses = scratch.get(size + width);
  float* maxima = guesses + size;
  guess_logits(kernels, args, part, guesses);
  const int32_t first = part.first_page * kPageTokens;
  // Positions outside the part land just past its guesses, which saves a branch.
  for (const int32_t position : std::span(layer.support(part.task), row.num_support))
    guesses[std::min<int64_t>(static_cast<uint32_t>(position - first), size)] = -INFINITY;

  kernels.fold_highest(guesses, size, width, maxima);
  const float least = kernels.find_threshold(maxima, width, row.count);
  std::array<int32_t, kPageTokens> found{};
  part.best.reserve(width);
  for (int32_t start = 0; start < size; start += kPageTokens) {
    const int64_t count = kernels.find_at_least(guesses + start, least, found.data());
    for (const int32_t at : std::span(found).first(count))
      part.best.push_back(rank_candidate(guesses[start + at], first + start + at));
  }
}

// As keep_best, which then has only equal scores left to decide between.
void keep_highest(const VectorKernels& kernels, std::vector<RankedCandidate>& ranked, int32_t count,
                  Scratch& scratch) {
  const int64_t size = round_up(std::ssize(ranked), kMostLanes);
  float* scores = scratch.get(size);
  std::fill(std::ranges::transform(ranked, scores, score_of).out, scores + size, -INFINITY);
  const float least = kernels.find_threshold(scores, size, count);
  size_t kept = 0;
  for (const RankedCandidate candidate : ranked) {
    ranked[kept] = candidate;
    kept += size_t{score_of(candidate) >= least};
  }
  ranked.resize(kept);
  keep_best(ranked, count);
}

}  // namespace

void CpuDevice::sketch(const SketchArgs& args) {
  const int64_t size = args.heads.head_dim;
  if (!has_tuned_recall(args.heads)) {
    PlainDevice::sketch(args);
    return;
  }
  threads().for_each(args.moves.size(), [&](int64_t index, Scratch& scratch) {
    const KvMove& move = args.moves.address()[index];
    float* rows = scratch.get(kPageTokens * size);
    for (const bool of_value : {false, true}) {
      const Bf16* row =
          args.from.data.address() + move.from + (of_value ? args.from.value_offset : 0);
      for (int token = 0; token < kPageTokens; ++token, row += args.token_stride) {
        if (args.heads.kv_type == KvType::int8) {
          kernels_.vector.int8_to_floats(row, size, rows + token * size);
        } else {
          kernels_.vector.f32.to_words(DType::bf16, row, size, rows + token * size);
        }
      }
      kernels_.vector.sketch_half({args.heads.head_dim}, of_value, rows,
                                  args.to.address() + move.to);
    }
  });
}

void CpuDevice::choose_recalled(const ChooseRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  if (!has_tuned_recall(layer.heads)) {
    PlainDevice::choose_recalled(args);
    return;
  }
  std::vector<ScanPart> parts = cut_scans(layer, num_threads());
  threads().for_each(std::ssize(parts), [&](int64_t index, Scratch& scratch) {
    scan_part(kernels_.vector, args, parts[index], scratch);
  });
  threads().for_each(layer.num_tasks(), [&](int64_t task, Scratch& scratch) {
    const int32_t count = layer.row_of(task).count;
    std::vector<RankedCandidate> best;
    for (const ScanPart& part : std::ranges::equal_range(parts, task, {}, &ScanPart::task))
      best.insert(best.end(), part.best.begin(), part.best.end());
    keep_highest(kernels_.vector, best, count, scratch);
    best.resize(count);
    std::ranges::copy(best, layer.chosen_of(task));
  });
}

// The rows lie far apart, so a task fetches all of its own before it reads any.
void CpuDevice::expand_recalled(const ExpandRecalledArgs& args) {
  constexpr int32_t kTaskRows = 32;
  const RecallLayer& layer = args.layer;
  const SketchLayout& layout = layer.places.layout;
  if (!has_tuned_recall(layer.heads)) {
    PlainDevice::expand_recalled(args);
    return;
  }
  const auto prefetch = [](const Bf16* first, int64_t size) {
    for (int64_t at = 0; at < size; at += kCacheLineBytes / 2) __builtin_prefetch(first + at);
    __builtin_prefetch(first + size - 1);
  };
  const int64_t num_runs = layer.most_count / kTaskRows;
  threads().for_each(layer.num_tasks() * num_runs, [&](int64_t run, Scratch&) {
    const int64_t task = run / num_runs;
    const auto first = static_cast<int32_t>(run % num_runs * kTaskRows);
    const int32_t end = std::min(first + kTaskRows, layer.row_of(task).count);
    std::array<const Bf16*, kTaskRows> sketches{};
    for (int32_t index = first; index < end; ++index) {
      const int32_t position = args.position(task, index);
      const Bf16* sketch = sketches[index - first] = layer.sketch(task, position / kPageTokens);
      prefetch(sketch + layout.means(position % kPageTokens, false), layout.head_dim);
      prefetch(sketch + layout.scanned_size(), layout.row(0) - layout.scanned_size());
      prefetch(sketch + layout.row(position % kPageTokens), layout.row(1) - layout.row(0));
    }
    for (int32_t index = first; index < end; ++index) {
      for (const bool of_value : {false, true}) {
        kernels_.vector.expand_row(layout, sketches[index - first],
                                   args.position(task, index) % kPageTokens, of_value,
                                   args.target(task, index, of_value));
      }
    }
  });
}

}  // namespace sfi::cpu
