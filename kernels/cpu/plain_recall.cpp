// Making a sketch, and recalling from it.
#include <cmath>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/stored_rows.h"
#include "kernels/keep_best.h"

namespace sfi::cpu {
namespace {

// Rounds the mean of `count` rows' `term`s to bf16, and writes it as that and as f32.
template <typename Term>
void write_means(const float* rows, int count, int64_t size, Term term, float* means, Bf16* to) {
  std::fill_n(means, size, 0.0F);
  for (int token = 0; token < count; ++token) {
    for (int64_t i = 0; i < size; ++i) means[i] += term(rows[token * size + i]);
  }
  for (int64_t i = 0; i < size; ++i) {
    to[i] = to_bf16(means[i] / static_cast<float>(count));
    means[i] = to_float(to[i]);
  }
}

// `rows` is a page's keys or values in f32, followed by room for one more row.
void sketch_half(const SketchLayout& layout, bool of_value, float* rows, Bf16* sketch) {
  const int64_t size = layout.head_dim;
  float* scales = rows + kPageTokens * size;
  const int block = of_value ? kPageTokens : SketchLayout::kBlockTokens;
  for (int first = 0; first < kPageTokens; first += block) {
    write_means(rows + first * size, block, size, std::identity(), scales,
                sketch + layout.means(first, of_value));
    for (int token = first; token < first + block; ++token) {
      for (int64_t i = 0; i < size; ++i) rows[token * size + i] -= scales[i];
    }
  }
  write_means(
      rows, kPageTokens, size, [](float x) { return std::abs(x); }, scales,
      sketch + layout.spreads(of_value));
  for (int64_t i = 0; i < size; ++i) scales[i] = std::max(SketchLayout::kLeastScale, scales[i]);

  for (int token = 0; token < kPageTokens; ++token) {
    float* row = rows + token * size;
    for (int64_t byte = 0; !of_value && byte < size / 8; ++byte) {
      unsigned signs = 0;
      for (int bit = 0; bit < 8; ++bit) signs |= unsigned{row[8 * byte + bit] > 0} << bit;
      reinterpret_cast<uint8_t*>(sketch)[byte * kPageTokens + token] = static_cast<uint8_t>(signs);
    }
    float farthest = SketchLayout::kLeastScale;
#pragma omp simd reduction(max : farthest)
    for (int64_t i = 0; i < size; ++i) {
      row[i] /= scales[i];
      farthest = std::max(farthest, std::abs(row[i]));
    }
    const float step = to_float(sketch[layout.step(token, of_value)] =
                                    to_bf16(farthest / SketchLayout::kHalfCodes));
    auto* codes = reinterpret_cast<uint8_t*>(sketch + layout.codes(token, of_value));
#pragma omp simd
    for (int64_t i = 0; i < size / 2; ++i) {
      codes[i] = static_cast<uint8_t>(SketchLayout::code_of(row[i] / step) |
                                      SketchLayout::code_of(row[size / 2 + i] / step) << 4);
    }
  }
}

// One query head's guesses for a page, of which `best` keeps each token's highest.
void guess_logits(const SketchLayout& layout, const Bf16* sketch, const float* query, float scale,
                  float lse, float* best) {
  std::vector<float> weights(layout.head_dim);
  float largest = SketchLayout::kLeastScale;
  for (int i = 0; i < layout.head_dim; ++i) {
    weights[i] = query[i] * to_float(sketch[layout.key_spreads() + i]);
    largest = std::max(largest, std::abs(weights[i]));
  }
  for (float& weight : weights)
    weight = std::rint(weight * (ChooseRecalledArgs::kMostWeight / largest));
  const auto* signs = reinterpret_cast<const uint8_t*>(sketch);
  for (int token = 0; token < kPageTokens; ++token) {
    float of_means = 0, of_signs = 0;
    for (int i = 0; i < layout.head_dim; ++i) {
      of_means += query[i] * to_float(sketch[layout.means(token, false) + i]);
      of_signs += (signs[i / 8 * kPageTokens + token] >> i % 8 & 1) != 0 ? weights[i] : -weights[i];
    }
    const float logit = of_means + of_signs * largest / ChooseRecalledArgs::kMostWeight;
    best[token] = std::max(best[token], scale * logit - lse);
  }
}

void expand_row(const SketchLayout& layout, const Bf16* sketch, int token, bool of_value,
                Bf16* to) {
  const Bf16* means = sketch + layout.means(token, of_value);
  const Bf16* spreads = sketch + layout.spreads(of_value);
  const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.codes(token, of_value));
  const float step = to_float(sketch[layout.step(token, of_value)]);
  const int half = layout.head_dim / 2;
  for (int i = 0; i < layout.head_dim; ++i) {
    const float steps = SketchLayout::steps_of(i < half ? codes[i] & 15 : codes[i - half] >> 4);
    to[i] = to_bf16(to_float(means[i]) + to_float(spreads[i]) * step * steps);
  }
}

}  // namespace

void PlainDevice::sketch(const SketchArgs& args) {
  const int64_t size = args.heads.head_dim;
  threads_.for_each(args.moves.size(), [&](int64_t index, Scratch& scratch) {
    const KvMove& move = args.moves.address()[index];
    float* rows = scratch.get((kPageTokens + 1) * size);
    for (const bool of_value : {false, true}) {
      const Bf16* row =
          args.from.data.address() + move.from + (of_value ? args.from.value_offset : 0);
      for (int token = 0; token < kPageTokens; ++token, row += args.token_stride) {
        for (int64_t i = 0; i < size; ++i)
          rows[token * size + i] = stored_element(args.heads, row, i);
      }
      sketch_half({args.heads.head_dim}, of_value, rows, args.to.address() + move.to);
    }
  });
}

void PlainDevice::choose_recalled(const ChooseRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  threads_.for_each(layer.num_tasks(), [&](int64_t task, Scratch&) {
    const RecallRow& row = layer.row_of(task);
    if (row.count == 0) return;
    std::vector<float> guesses(int64_t{row.num_pages} * kPageTokens, -INFINITY);
    for (int32_t page = 0; page < row.num_pages; ++page) {
      for (int64_t head = 0; head < layer.heads.group_size(); ++head) {
        guess_logits(layer.places.layout, layer.sketch(task, page),
                     args.queries_of(task) + head * layer.heads.head_dim, args.scale,
                     args.lse_of(task)[head], &guesses[int64_t{page} * kPageTokens]);
      }
    }
    for (const int32_t position : std::span(layer.support(task), row.num_support)) {
      if (position < std::ssize(guesses)) guesses[position] = -INFINITY;
    }
    std::vector<RankedCandidate> ranked(guesses.size());
    for (int32_t at = 0; at < std::ssize(guesses); ++at)
      ranked[at] = rank_candidate(guesses[at], at);
    keep_best(ranked, row.count);
    std::ranges::copy(ranked, layer.chosen_of(task));
  });
}

void PlainDevice::expand_recalled(const ExpandRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  threads_.for_each(layer.num_tasks(), [&](int64_t task, Scratch&) {
    for (int32_t index = 0; index < layer.row_of(task).count; ++index) {
      const int32_t position = args.position(task, index);
      for (const bool of_value : {false, true}) {
        expand_row(layer.places.layout, layer.sketch(task, position / kPageTokens),
                   position % kPageTokens, of_value, args.target(task, index, of_value));
      }
    }
  });
}

}  // namespace sfi::cpu
