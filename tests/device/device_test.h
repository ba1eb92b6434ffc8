// The fixture of the Device suite: each test runs on every back end, through the interface alone.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <memory>
#include <vector>

#include "kernels/device_array.h"
#include "model/int8_weights.h"
#include "tests/support/checks.h"
#include "tests/support/devices.h"
#include "tests/support/random_values.h"

namespace sfi::test {

// A device, and memory on it that lasts as long.
class Bench {
 public:
  explicit Bench(const DeviceKind& kind) : device_(kind.make(2)) {}

  Device* operator->() const { return device_.get(); }
  Device& operator*() const { return *device_; }

  template <typename T>
  DeviceSpan<T> put(const std::vector<T>& values) {
    const DeviceSpan<T> span = room<T>(std::ssize(values));
    upload(*device_, values, span);
    return span;
  }

  template <typename T>
  DeviceSpan<T> room(int64_t count) {
    memory_.push_back(device_->allocate(count * static_cast<int64_t>(sizeof(T))));
    return {reinterpret_cast<T*>(memory_.back().get()), count};
  }

  template <typename T>
  auto get(DeviceSpan<T> span) {
    return download(*device_, span);
  }

  // `values` are exact in the types without scales. MXFP4 gets random ones of their spread.
  Weight weight(DType type, int64_t rows, const std::vector<float>& values) {
    return device_->load(tensor(type, rows, values));
  }

  HostTensor tensor(DType type, int64_t rows, const std::vector<float>& values) {
    std::vector<std::byte>& bytes = host_weights_.emplace_back();
    if (type == DType::fp8) return to_fp8(rows, values, bytes);
    if (type == DType::mxfp4) return random_mxfp4(rows, std::ssize(values) / rows, bytes);
    if (type == DType::int8) {
      const int64_t columns = std::ssize(values) / rows;
      bytes.resize(matrix_bytes(type, rows, columns));
      return quantize({DType::f32, rows, columns, std::as_bytes(std::span(values))}, bytes, 1);
    }
    for (const float value : values) {
      const auto bits = std::bit_cast<uint32_t>(value);
      const auto scaled = std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112F);
      uint32_t stored = bits;
      if (type == DType::bf16) stored = bits >> 16;
      if (type == DType::f16) stored = (bits >> 31 << 15) | (scaled >> 13);
      for (int64_t i = 0; i < size_of(type); ++i)
        bytes.push_back(static_cast<std::byte>(stored >> (8 * i)));
    }
    return {type, rows, std::ssize(values) / rows, bytes};
  }

  int fp8_scale_shift = 7;

 private:
  // It rounds towards zero. Neighbouring runs of columns get quite different scales.
  HostTensor to_fp8(int64_t rows, const std::vector<float>& values,
                    std::vector<std::byte>& bytes) const {
    const int64_t columns = std::ssize(values) / rows;
    const int64_t width = scales_per_row(columns, fp8_scale_shift);
    bytes.resize(matrix_bytes(DType::fp8, rows, columns, fp8_scale_shift));
    auto* scales = reinterpret_cast<float*>(&bytes[scaled_padding(rows * columns)]);
    for (int64_t i = 0; i < rows * width; ++i)
      scales[i] = 0.02F * static_cast<float>(1 + i % 7 * 9);
    const HostTensor tensor{DType::fp8, rows, columns, bytes, fp8_scale_shift};
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const float steps = std::abs(values[i]) / tensor.scales().at(i / columns, i % columns);
      bytes[i] = static_cast<std::byte>(std::bit_cast<uint32_t>(steps * 0x1p-120F) >> 20 |
                                        (values[i] < 0 ? 0x80U : 0));
    }
    return tensor;
  }

  HostTensor random_mxfp4(int64_t rows, int64_t columns, std::vector<std::byte>& bytes) const {
    Random random(host_weights_.size());
    const int64_t least = 123 - std::ilogb(static_cast<double>(columns)) / 2;
    for (int64_t i = 0; i < matrix_bytes(DType::mxfp4, rows, columns); ++i) {
      bytes.push_back(static_cast<std::byte>(
          i < rows * columns / 2 ? random.between(0, 255) : random.between(least, least + 3)));
    }
    return {DType::mxfp4, rows, columns, bytes};
  }

  std::deque<std::vector<std::byte>> host_weights_;
  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> memory_;
};

// Norms and biases never have scales.
inline DType vector_type(DType type) { return has_scales(type) ? DType::bf16 : type; }

// Multiples of a power of two near `spread` / 64, which bf16 and f16 hold exactly.
inline std::vector<float> exact_values(Random& random, int64_t count, double spread) {
  const double step = std::exp2(std::round(std::log2(spread / 64)));
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.between(-110, 110) * step);
  return values;
}

class DeviceTest : public testing::TestWithParam<DeviceKind> {
 protected:
  // For sums of unit variance. Rounding an operand to bf16 errs by 2^-9 of each term.
  static double tolerance() { return GetParam().rounds_operands ? 2e-2 : 2e-5; }

  // `compute` takes a Bench and returns floats; they must equal the plain twin's.
  template <typename Compute>
  testing::AssertionResult matches_plain(const Compute& compute, double within = tolerance()) {
    Bench tested(GetParam());
    Bench plain(plain_device_kind());
    return all_near(compute(tested), compute(plain), within);
  }
};

#define SFI_FOR_EVERY_DEVICE(suite)                                           \
  INSTANTIATE_TEST_SUITE_P(Devices, suite, testing::ValuesIn(device_kinds()), \
                           testing::PrintToStringParamName())

}  // namespace sfi::test
