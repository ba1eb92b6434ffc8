// Recall's threaded kernels.
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/row_math.h"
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
    // Each sketch lies on memory pages of its own. Touching the next run's together lets the misses
    // in the TLB overlap.
    for (int32_t i = done + count; i < std::min(done + count + kRun, part.num_pages); ++i) {
      __builtin_prefetch(sketches[i]);
      __builtin_prefetch(sketches[i] + layer.places.layout.scanned_size() - 1);
    }
    kernels.scan_sketch({layer.places.layout, &sketches[done], count,
                         args.spreads_of(part.task, page), args.queries_of(part.task),
                         args.lse_of(part.task), layer.heads.group_size(), args.scale,
                         guesses + int64_t{done} * kPageTokens});
    done += count;
  }
}

// The guesses are read as kFolds lines, and the maxima of their columns are folded again, into a
// few times as many as are wanted. At least `count` guesses reach the maximum that ranks there, and
// few more do. Only the columns that reach it are searched.
void scan_part(const VectorKernels& kernels, const ChooseRecalledArgs& args, ScanPart& part,
               Scratch& scratch) {
  constexpr int64_t kFolds = 8;
  const RecallLayer& layer = args.layer;
  const RecallRow& row = layer.row_of(part.task);
  const int64_t size = int64_t{part.num_pages} * kPageTokens;
  const int64_t num_maxima = round_up(int64_t{2} * row.count, kPageTokens);
  const int64_t width = std::max(round_up(size / kFolds, kPageTokens), num_maxima);
  float* guesses = scratch.get(size + width + num_maxima);
  float* columns = guesses + size;
  float* maxima = columns + width;
  guess_logits(kernels, args, part, guesses);
  const int32_t first = part.first_page * kPageTokens;
  // Positions outside the part land just past its guesses, which saves a branch.
  for (const int32_t position : std::span(layer.support(part.task), row.num_support))
    guesses[std::min<int64_t>(static_cast<uint32_t>(position - first), size)] = -INFINITY;

  kernels.fold_highest(guesses, size, width, columns);
  kernels.fold_highest(columns, width, num_maxima, maxima);
  const float least = kernels.find_threshold(maxima, num_maxima, row.count);
  std::vector<int32_t> reached;
  reached.reserve(num_maxima);
  std::array<int32_t, kPageTokens> found{};
  for (int32_t start = 0; start < width; start += kPageTokens) {
    const int64_t count = kernels.find_at_least(columns + start, least, found.data());
    for (const int32_t at : std::span(found).first(count)) reached.push_back(start + at);
  }
  size_t kept = 0;
  for (int64_t line = 0; line < size; line += width) {
    part.best.resize(kept + reached.size());
    for (const int32_t column : reached) {
      const int64_t at = line + column;
      if (at >= size) break;
      part.best[kept] = at;
      kept += size_t{guesses[at] >= least};
    }
  }
  part.best.resize(kept);
  for (RankedCandidate& at : part.best)
    at = rank_candidate(guesses[at], first + static_cast<int32_t>(at));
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

constexpr int64_t kPartTokens = kLogitsMultiple;

// Writes [keys, values][kPartTokens][head_dim], with zeros past `count`. The rows lie far apart, so
// each is fetched while earlier ones are read.
void expand_rows(const VectorKernels& kernels, const AttendRecalledArgs& args, int64_t task,
                 int32_t first, int64_t count, float* rows) {
  constexpr int32_t kRowsAhead = 4;
  const SketchLayout& layout = args.layer.places.layout;
  const auto prefetch = [](const Bf16* start, int64_t size) {
    for (int64_t at = 0; at < size; at += kCacheLineBytes / 2) __builtin_prefetch(start + at);
    __builtin_prefetch(start + size - 1);
  };
  std::array<std::pair<const Bf16*, int>, kPartTokens> places{};
  for (int32_t i = 0; i < count; ++i) {
    const int32_t position = args.position(task, first + i);
    const auto [sketch, token] =
        places[i] = {args.layer.sketch(task, position / kPageTokens), position % kPageTokens};
    __builtin_prefetch(sketch + layout.scanned_size());
    __builtin_prefetch(sketch + layout.row(token));
  }
  float* values = rows + kPartTokens * layout.head_dim;
  for (int64_t i = -kRowsAhead; i < count; ++i) {
    if (i + kRowsAhead < count) {
      const auto [sketch, token] = places[i + kRowsAhead];
      prefetch(sketch + layout.means(token, false), layout.head_dim);
      prefetch(sketch + layout.scanned_size(), layout.row(0) - layout.scanned_size());
      prefetch(sketch + layout.row(token), layout.row(1) - layout.row(0));
    }
    if (i < 0) continue;
    const auto [sketch, token] = places[i];
    kernels.expand_row(layout, sketch, token, false, rows + i * layout.head_dim);
    kernels.expand_row(layout, sketch, token, true, values + i * layout.head_dim);
  }
  for (float* half : {rows, values})
    std::fill(half + count * layout.head_dim, half + kPartTokens * layout.head_dim, 0.0F);
}

// Writes each of the task's heads' output over some of its tokens, and then their log-sum-exps.
void attend_part(const VectorKernels& kernels, const AttendRecalledArgs& args, int64_t task,
                 int32_t first, float* results, Scratch& scratch) {
  constexpr int64_t kSteps = kPartTokens / kRuns;
  const int64_t size = args.layer.heads.head_dim, num_heads = args.layer.heads.group_size();
  const int64_t count = std::min<int64_t>(args.layer.row_of(task).count - first, kPartTokens);
  float* keys = scratch.get(2 * kPartTokens * size + num_heads * (size + 2 * kPartTokens));
  float* values = keys + kPartTokens * size;
  float* queries = values + kPartTokens * size;
  float* products = queries + num_heads * size;
  float* weights = products + num_heads * kPartTokens;
  expand_rows(kernels, args, task, first, count, keys);
  for (int64_t head = 0; head < num_heads; ++head) {
    kernels.f32.pack_input(args.queries.address() + (task * num_heads + head) * size, size,
                           DType::f32, queries + head * size);
  }
  DotArgs dot{queries, num_heads, DType::f32, {}, kSteps, size, products, kPartTokens};
  for (int64_t run = 0; run < kRuns; ++run) dot.runs[run] = keys + run * kSteps * size;
  kernels.f32.dot(dot);
  for (int64_t head = 0; head < num_heads; ++head) {
    float* line = weights + head * kPartTokens;
    for (int64_t i = 0; i < kPartTokens; ++i) {
      const float product = products[head * kPartTokens + i % kSteps * kRuns + i / kSteps];
      line[i] = i < count ? args.scale * product : kMinusInfinity;
    }
    RunningSoftmax softmax;
    kernels.softmax_line(line, kPartTokens, softmax, line);
    for (int64_t i = 0; i < kPartTokens; ++i) line[i] *= 1 / softmax.sum;
    results[num_heads * size + head] = softmax.highest + std::log(softmax.sum);
  }
  Prefetcher nothing{values};
  kernels.f32.multiply(
      {weights, kPartTokens, values, size, results, size, num_heads, kPartTokens, size, false},
      nothing);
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

void CpuDevice::attend_recalled(const AttendRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  const HeadShape& heads = layer.heads;
  if (!has_tuned_recall(heads)) {
    PlainDevice::attend_recalled(args);
    return;
  }
  const int64_t num_parts = layer.most_count / kPartTokens, group_size = heads.group_size();
  const int64_t part_size = group_size * (heads.head_dim + 1);
  const auto results =
      std::make_unique_for_overwrite<float[]>(layer.num_tasks() * num_parts * part_size);
  threads().for_each(layer.num_tasks() * num_parts, [&](int64_t part, Scratch& scratch) {
    const auto first = static_cast<int32_t>(part % num_parts * kPartTokens);
    if (first < layer.row_of(part / num_parts).count)
      attend_part(kernels_.vector, args, part / num_parts, first, &results[part * part_size],
                  scratch);
  });
  for (int64_t item = 0; item < layer.rows.size() * heads.num_heads; ++item) {
    const int64_t task = item / group_size, head = item % group_size;
    const HeadPartial partial(heads, args.partials.address(), item / heads.num_heads,
                              item % heads.num_heads);
    for (int64_t part = 0; part * kPartTokens < layer.row_of(task).count; ++part) {
      const float* own = &results[(task * num_parts + part) * part_size];
      partial.merge(own + head * heads.head_dim, own[group_size * heads.head_dim + head]);
    }
  }
}

}  // namespace sfi::cpu
