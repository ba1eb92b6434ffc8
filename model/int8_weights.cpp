#include "model/int8_weights.h"

#include <algorithm>
#include <cmath>

#include "common/parallel.h"

namespace sfi {
namespace {

// Returns the scale. It is NaN if the row is not finite, so that the fault still shows.
template <typename T>
float quantize_row(const T* row, int64_t size, Int8* steps) {
  uint32_t largest_bits = 0;  // magnitudes, NaN's too, order as their bits do
  for (int64_t i = 0; i < size; ++i)
    largest_bits = std::max(largest_bits, std::bit_cast<uint32_t>(std::abs(to_float(row[i]))));
  const auto largest = std::bit_cast<float>(largest_bits);
  const float scale = largest / INT8_MAX;
  if (!std::isnormal(scale)) {
    std::fill_n(steps, size, Int8{0});
    return std::isfinite(largest) ? 0 : NAN;
  }
  for (int64_t i = 0; i < size; ++i) {
    const float exact = to_float(row[i]) / scale;
    steps[i].steps = static_cast<int8_t>(exact + std::copysign(0.5F, exact));
  }
  return scale;
}

}  // namespace

HostTensor quantize(const HostTensor& matrix, std::span<std::byte> bytes, int num_threads,
                    std::optional<Range> columns) {
  const Range kept = columns.value_or(Range{0, matrix.columns});
  auto* steps = reinterpret_cast<Int8*>(bytes.data());
  auto* scales = reinterpret_cast<float*>(bytes.data() + scaled_padding(matrix.rows * kept.count));
  with_elements(matrix.type, matrix.bytes.data(), [&](const auto* elements) {
    parallel_for(num_threads, matrix.rows, [&](int64_t row, int) {
      scales[row] = quantize_row(elements + row * matrix.columns + kept.first, kept.count,
                                 steps + row * kept.count);
    });
  });
  return {DType::int8, matrix.rows, kept.count, bytes};
}

}  // namespace sfi
