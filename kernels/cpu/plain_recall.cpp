// Making a sketch, and recalling from it.
#include <cmath>
#include <numeric>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"
#include "kernels/cpu/stored_rows.h"
#include "kernels/keep_best.h"

namespace sfi::cpu {
namespace {

// Takes the means out of one channel of a page's rows, and divides it by its range.
void sketch_channel(const SketchLayout& layout, bool of_value, int channel, float* rows,
                    Bf16* sketch) {
  const auto element = [&](int64_t token) -> float& {
    return rows[token * layout.head_dim + channel];
  };
  const int block = of_value ? kPageTokens : kBlockTokens;
  float distances = 0;
  float farthest = SketchLayout::kLeastScale;
  for (int first = 0; first < kPageTokens; first += block) {
    float sum = 0;
    for (int token = first; token < first + block; ++token) sum += element(token);
    const Bf16 mean = to_bf16(sum / static_cast<float>(block));
    sketch[layout.means(first, of_value) + channel] = mean;
    for (int token = first; token < first + block; ++token) {
      element(token) -= to_float(mean);
      distances += std::abs(element(token));
      farthest = std::max(farthest, std::abs(element(token)));
    }
  }
  if (!of_value) sketch[layout.key_spreads() + channel] = to_bf16(distances / kPageTokens);
  const float range = to_float(sketch[layout.ranges(of_value) + channel] = to_bf16(farthest));
  for (int token = 0; token < kPageTokens; ++token) element(token) /= range;
}

// `rows` is a page's keys or values in f32.
void sketch_half(const SketchLayout& layout, bool of_value, float* rows, Bf16* sketch) {
  const int64_t size = layout.head_dim;
  for (int channel = 0; channel < size; ++channel)
    sketch_channel(layout, of_value, channel, rows, sketch);
  for (int token = 0; token < kPageTokens; ++token) {
    float* row = rows + token * size;
    for (int64_t byte = 0; !of_value && byte < size / 8; ++byte) {
      unsigned signs = 0;
      for (int bit = 0; bit < 8; ++bit) signs |= unsigned{row[8 * byte + bit] > 0} << bit;
      reinterpret_cast<uint8_t*>(sketch)[byte * kPageTokens + token] = static_cast<uint8_t>(signs);
    }
    float farthest = SketchLayout::kLeastScale;
    for (int64_t i = 0; i < size; ++i) {
      farthest = std::max(farthest, std::abs(row[i]));
    }
    const float step = to_float(sketch[layout.step(token, of_value)] =
                                    to_bf16(farthest / SketchLayout::kMostSteps));
    auto* codes = reinterpret_cast<uint8_t*>(sketch + layout.codes(token, of_value));
    for (int64_t i = 0; i < size / 2; ++i) {
      codes[i] = static_cast<uint8_t>(SketchLayout::code_of(row[i] / step) |
                                      SketchLayout::code_of(row[size / 2 + i] / step) << 4);
    }
  }
}

// One query head's guesses for a page, of which `best` keeps each token's highest.
void guess_logits(const SketchLayout& layout, const Bf16* sketch, const Bf16* spreads,
                  const float* query, float scale, float lse, float* best) {
  std::vector<float> weights(layout.head_dim);
  float largest = SketchLayout::kLeastScale;
  for (int i = 0; i < layout.head_dim; ++i) {
    weights[i] = query[i] * to_float(spreads[i]);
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
                float* to) {
  const Bf16* means = sketch + layout.means(token, of_value);
  const Bf16* ranges = sketch + layout.ranges(of_value);
  const auto* codes = reinterpret_cast<const uint8_t*>(sketch + layout.codes(token, of_value));
  const float step = to_float(sketch[layout.step(token, of_value)]);
  const int half = layout.head_dim / 2;
  for (int i = 0; i < layout.head_dim; ++i) {
    const float steps = SketchLayout::steps_of(i < half ? codes[i] & 15 : codes[i - half] >> 4);
    to[i] = to_float(means[i]) + to_float(ranges[i]) * step * steps;
  }
}

}  // namespace

void PlainDevice::sketch(const SketchArgs& args) {
  const int64_t size = args.heads.head_dim;
  threads_.for_each(args.moves.size(), [&](int64_t index, Scratch& scratch) {
    const KvMove& move = args.moves.address()[index];
    float* rows = scratch.get(kPageTokens * size);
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
        guess_logits(layer.places.layout, layer.sketch(task, page), args.spreads_of(task, page),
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

// One token is a partial result of its own: its value, and its logit.
void PlainDevice::attend_recalled(const AttendRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  const HeadShape& heads = layer.heads;
  threads_.for_each(layer.rows.size() * heads.num_heads, [&](int64_t item, Scratch&) {
    const int64_t task = item / heads.group_size();
    const float* query = args.queries.address() + item * heads.head_dim;
    const HeadPartial partial(heads, args.partials.address(), item / heads.num_heads,
                              item % heads.num_heads);
    std::vector<float> key(heads.head_dim), value(heads.head_dim);
    for (int32_t index = 0; index < layer.row_of(task).count; ++index) {
      const int32_t position = args.position(task, index);
      const Bf16* sketch = layer.sketch(task, position / kPageTokens);
      expand_row(layer.places.layout, sketch, position % kPageTokens, false, key.data());
      expand_row(layer.places.layout, sketch, position % kPageTokens, true, value.data());
      partial.merge(value.data(),
                    args.scale * std::inner_product(key.begin(), key.end(), query, 0.0F));
    }
  });
}

}  // namespace sfi::cpu
