// The element types of weights and KV.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace sfi {

struct Bf16 {
  uint16_t bits;
};

struct F16 {
  uint16_t bits;
};

// Of a matrix whose rows each have a scale.
struct Int8 {
  int8_t steps;
};

// E4M3, of a matrix that has scales.
struct Fp8 {
  uint8_t bits;
};

// Two elements of an MXFP4 matrix in E2M1, the first in the low bits.
struct Fp4Pair {
  uint8_t bits;
};

// Only experts may be in MXFP4.
enum class DType : uint8_t { bf16, f16, f32, int8, fp8, mxfp4 };

// A matrix of such a type is its elements, then its Scales or its Fp4Scales, row by row.
constexpr bool has_scales(DType type) { return type >= DType::int8; }

// Of one element, or of an Fp4Pair.
constexpr int64_t size_of(DType type) {
  if (has_scales(type)) return 1;
  return type == DType::f32 ? 4 : 2;
}

constexpr int64_t size_of(DType type, int64_t num_elements) {
  return type == DType::mxfp4 ? num_elements / 2 : num_elements * size_of(type);
}

// The columns of an MXFP4 matrix that share a scale. Its rows are whole blocks.
inline constexpr int64_t kFp4Block = 32;

// Each run of 2^scale_shift columns of a row has a scale. int8 has one for each row.
inline constexpr int kScalePerRow = 30, kLeastScaleShift = 5;
// GPUs multiply an FP8 matrix's scales by 2^120.
inline constexpr float kFp8ScaleLimit = 128;

constexpr int64_t scales_per_row(int64_t columns, int scale_shift) {
  return ((columns - 1) >> scale_shift) + 1;
}

// The size of the elements, or of the scales, with their padding.
constexpr int64_t scaled_padding(int64_t bytes) { return (bytes + 15) / 16 * 16; }

constexpr int64_t matrix_bytes(DType type, int64_t rows, int64_t columns,
                               int scale_shift = kScalePerRow) {
  if (!has_scales(type)) return rows * columns * size_of(type);
  if (type == DType::mxfp4) return rows * columns / 2 + scaled_padding(rows * columns / kFp4Block);
  return scaled_padding(rows * columns) +
         scaled_padding(rows * scales_per_row(columns, scale_shift) * int64_t{sizeof(float)});
}

// What a matrix's elements are multiplied by.
struct Scales {
  const float* values = nullptr;  // null unless it is in int8 or FP8
  int32_t per_row = 1;
  int32_t shift = kScalePerRow;

  static constexpr Scales of(DType type, const void* data, int64_t rows, int64_t columns,
                             int shift) {
    if (type != DType::int8 && type != DType::fp8) return {};
    return {static_cast<const float*>(data) + scaled_padding(rows * columns) / sizeof(float),
            static_cast<int32_t>(scales_per_row(columns, shift)), shift};
  }
  constexpr const float* of_row(int64_t row) const { return values + row * per_row; }
  constexpr float at(int64_t row, int64_t column) const {
    return values == nullptr ? 1 : of_row(row)[column >> shift];
  }
};

// 2^(exponent - 127), except that the least is 0 and the code for NaN is infinite.
constexpr float fp4_scale(uint8_t exponent) {
  return std::bit_cast<float>(uint32_t{exponent} << 23);
}

// What an MXFP4 matrix's elements are multiplied by.
struct Fp4Scales {
  const uint8_t* exponents = nullptr;
  int32_t per_row = 1;

  static constexpr Fp4Scales of(const void* data, int64_t rows, int64_t columns) {
    return {static_cast<const uint8_t*>(data) + rows * columns / 2,
            static_cast<int32_t>(columns / kFp4Block)};
  }
  constexpr const uint8_t* of_row(int64_t row) const { return exponents + row * per_row; }
  constexpr float at(int64_t row, int column) const {
    return fp4_scale(of_row(row)[column / int{kFp4Block}]);
  }
};

// By code.
inline constexpr std::array<float, 16> kFp4Values{0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                                  0, -0.5, -1, -1.5, -2, -3, -4, -6};

inline float fp4_element(const Fp4Pair* pairs, int64_t index) {
  return kFp4Values[pairs[index / 2].bits >> (index % 2 * 4) & 0xFU];
}

inline float to_float(float value) { return value; }

inline float to_float(Int8 value) { return value.steps; }

inline float to_float(Bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

inline float to_float(F16 value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000U} << 16;
  const uint32_t magnitude = uint32_t{value.bits & 0x7FFFU} << 13;
  if ((value.bits & 0x7C00U) == 0x7C00U) {
    return std::bit_cast<float>(sign | 0x7F800000U | magnitude);
  }
  // The product moves the exponent's bias from 15 to 127, and normalises subnormal values.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

// An FP8 element's bits, in the places of an f16's, give a value that is this many times too small.
inline constexpr float kFp8InF16 = 256;

// The code for NaN gives 480.
inline float to_float(Fp8 value) {
  const auto bits = static_cast<uint16_t>((value.bits & 0x80U) << 8 | (value.bits & 0x7FU) << 7);
  return to_float(F16{bits}) * kFp8InF16;
}

// Rounds to nearest, ties to even.
inline Bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return {0x7FC0};
  return {static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16)};
}

// Calls `visit` with `data` as a pointer to elements of `type`, which is not MXFP4.
template <typename Visit>
decltype(auto) with_elements(DType type, const void* data, Visit&& visit) {
  if (type == DType::bf16) return visit(static_cast<const Bf16*>(data));
  if (type == DType::f16) return visit(static_cast<const F16*>(data));
  if (type == DType::int8) return visit(static_cast<const Int8*>(data));
  if (type == DType::fp8) return visit(static_cast<const Fp8*>(data));
  return visit(static_cast<const float*>(data));
}

}  // namespace sfi
