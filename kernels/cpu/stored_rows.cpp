#include "kernels/cpu/stored_rows.h"

#include <algorithm>
#include <cmath>

namespace sfi::cpu {
namespace {

inline void butterflies(float* values, int64_t size, int64_t distance) {
  for (float* low = values; low < values + size; low += 2 * distance) {
    for (int64_t i = 0; i < distance; ++i) {
      const float sum = low[i] + low[distance + i];
      low[distance + i] = low[i] - low[distance + i];
      low[i] = sum;
    }
  }
}

// Magnitudes are ordered as their bits are, with NaN above all.
float largest_magnitude(const float* values, int64_t size) {
  int32_t largest = 0;
  for (int64_t i = 0; i < size; ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  }
  return std::bit_cast<float>(largest);
}

void store_int8(const float* values, int64_t size, float squared_norm, int8_t* bytes) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float step = largest_magnitude(values, size) / kInt8Largest;
  const Int8Tail tail{int8_scale(std::bit_cast<uint32_t>(step)), to_bf16(squared_norm)};
  const float divisor = tail.scale.bits == 0 ? 1 : to_float(tail.scale);
  for (int64_t i = 0; i < size; ++i) {
    bytes[i] = static_cast<int8_t>(std::bit_cast<int32_t>(values[i] / divisor + kRounder));
  }
  std::memcpy(bytes + size, &tail, sizeof tail);
}

}  // namespace

float sum_of_squares(const float* values, int64_t size) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < size; ++i) squares += values[i] * values[i];
  return squares;
}

void hadamard(float* values, int64_t size) {
  // The short distances are spelled out so that the compiler can vectorise each.
  static_assert(kInt8HeadMultiple == 16);
  butterflies(values, size, 1);
  butterflies(values, size, 2);
  butterflies(values, size, 4);
  butterflies(values, size, 8);
  int64_t block = kInt8HeadMultiple;
  for (; size % (2 * block) == 0; block *= 2) butterflies(values, size, block);
  const float factor = 1 / std::sqrt(static_cast<float>(block));
  for (int64_t i = 0; i < size; ++i) values[i] *= factor;
}

void store_row(const HeadShape& heads, const float* values, float squared_norm, Bf16* row) {
  if (heads.kv_type == KvType::int8) {
    store_int8(values, heads.head_dim, squared_norm, reinterpret_cast<int8_t*>(row));
  } else {
    std::transform(values, values + heads.head_dim, row, to_bf16);
  }
}

double stored_squared_norm(const HeadShape& heads, const Bf16* row) {
  if (heads.kv_type == KvType::int8) {
    return to_float(int8_tail(int8_bytes(row), heads.head_dim).squared_norm);
  }
  double squares = 0;
  for (int64_t i = 0; i < heads.head_dim; ++i)
    squares += double{to_float(row[i])} * to_float(row[i]);
  return squares;
}

}  // namespace sfi::cpu
