// Writing and reading one stored key or value on the host.
#pragma once

#include <cstring>

#include "kernels/int8_rows.h"
#include "model/config.h"

namespace sfi::cpu {

inline const int8_t* int8_bytes(const Bf16* row) { return reinterpret_cast<const int8_t*>(row); }

inline Int8Tail int8_tail(const int8_t* row, int64_t head_dim) {
  Int8Tail tail{};
  std::memcpy(&tail, row + head_dim, sizeof tail);
  return tail;
}

float sum_of_squares(const float* values, int64_t size);

// The orthonormal Hadamard transform, in place, of each block of the largest power of two that
// divides `size`, which is a multiple of kInt8HeadMultiple.
void hadamard(float* values, int64_t size);

// Only an int8 row keeps `squared_norm`.
void store_row(const HeadShape& heads, const float* values, float squared_norm, Bf16* row);

// These two are exact.
inline float stored_element(const HeadShape& heads, const Bf16* row, int64_t index) {
  if (heads.kv_type == KvType::bf16) return to_float(row[index]);
  const int8_t* bytes = int8_bytes(row);
  return static_cast<float>(bytes[index]) * to_float(int8_tail(bytes, heads.head_dim).scale);
}
double stored_squared_norm(const HeadShape& heads, const Bf16* row);

inline double stored_dot(const HeadShape& heads, const float* query, const Bf16* key) {
  double sum = 0;
  for (int64_t i = 0; i < heads.head_dim; ++i)
    sum += double{query[i]} * stored_element(heads, key, i);
  return sum;
}

}  // namespace sfi::cpu
