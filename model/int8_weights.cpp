#include "model/int8_weights.h"

#include <algorithm>
#include <cmath>

#include "common/error.h"
#include "common/mapped_memory.h"
#include "common/parallel.h"
#include "common/sizes.h"

namespace sfi {
namespace {

constexpr int64_t kCacheLineBytes = 64;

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

std::vector<HostTensor*> matrices_of(HostWeights& weights) {
  std::vector<HostTensor*> matrices;
  for (auto& [spec, values, bias] : weights.tensors) {
    if (!spec.is_norm() && spec.role != Role::router) matrices.push_back(&values);
  }
  return matrices;
}

int64_t quantized_bytes(const HostTensor& matrix) {
  return matrix_bytes(DType::int8, matrix.rows, matrix.columns);
}

}  // namespace

HostTensor quantize(const HostTensor& matrix, std::span<std::byte> bytes, int num_threads) {
  auto* steps = reinterpret_cast<Int8*>(bytes.data());
  auto* scales = reinterpret_cast<float*>(bytes.data() + int8_padded(matrix.rows * matrix.columns));
  with_elements(matrix.type, matrix.bytes.data(), [&](const auto* elements) {
    parallel_for(num_threads, matrix.rows, [&](int64_t row, int) {
      const int64_t first = row * matrix.columns;
      scales[row] = quantize_row(elements + first, matrix.columns, steps + first);
    });
  });
  return {DType::int8, matrix.rows, matrix.columns, bytes};
}

Int8Weights::Int8Weights(const HostWeights& stored, int num_threads) : weights_(stored) {
  const std::vector<HostTensor*> matrices = matrices_of(weights_);
  int64_t total = 0;
  for (const HostTensor* matrix : matrices)
    total += round_up(quantized_bytes(*matrix), kCacheLineBytes);
  memory_ = map_memory(total, Touched::wholly);
  if (!memory_) {
    refuse(
        "cannot allocate {} for int8 weights ({}): free some memory, or leave out --weight-dtype",
        format_bytes(total), system_reason());
  }
  std::byte* next = memory_.get();
  for (HostTensor* matrix : matrices) {
    const int64_t size = quantized_bytes(*matrix);
    *matrix = quantize(*matrix, {next, static_cast<size_t>(size)}, num_threads);
    next += round_up(size, kCacheLineBytes);
  }
}

}  // namespace sfi
