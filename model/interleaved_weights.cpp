#include "model/interleaved_weights.h"

#include <cstring>

#include "common/bug.h"
#include "common/error.h"
#include "common/parallel.h"
#include "common/sizes.h"

namespace sfi {
namespace {

HostTensor find_unquantized(TensorFiles& files, const std::string& name,
                            const std::vector<int64_t>& shape) {
  const HostTensor tensor = files.get(name, shape);
  if (tensor.type != DType::fp8) return tensor;
  refuse("{}: tensor {} is F8_E4M3: use this model's MXFP4 or bf16 checkpoint",
         files.folder().string(), name);
}

HostTensor part_of_bias(TensorFiles& files, const HostTensor& whole, const Interleaving& rows) {
  const int64_t size = size_of(whole.type), count = whole.columns / rows.step;
  std::vector<std::byte> bytes(count * size);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(&bytes[i * size], &whole.bytes[rows.stored(i) * size], size);
  return {whole.type, 1, count, files.keep(std::move(bytes))};
}

// In bands of rows, so that each line of the stored matrix is read once.
template <typename T>
void copy_transposed(const T* stored, int64_t stride, const Interleaving& rows, const Slice& slice,
                     T* to, int num_threads) {
  constexpr int64_t kBand = 32;
  const int64_t width = slice.columns.count;
  parallel_for(num_threads, ceil_div(slice.rows.count, kBand), [&](int64_t band, int) {
    const int64_t end = std::min((band + 1) * kBand, slice.rows.count);
    for (int64_t column = 0; column < width; ++column) {
      const T* line = stored + (slice.columns.first + column) * stride;
      for (int64_t row = band * kBand; row < end; ++row)
        to[row * width + column] = line[rows.stored(slice.rows.first + row)];
    }
  });
}

}  // namespace

HostWeight find_interleaved(TensorFiles& files, const std::string& stored, const TensorName& name,
                            const TensorSpec& spec, int64_t num_experts) {
  const Interleaving rows{name.part, name.num_parts};
  const int64_t expert = spec.expert.value(), height = rows.step * spec.rows;
  HostWeight weight{.spec = spec, .interleaving = rows};
  weight.bias = part_of_bias(
      files, find_unquantized(files, stored + "_bias", {num_experts, height}).slice(expert, 1),
      rows);
  if (!files.contains(stored + "_blocks")) {
    weight.values = find_unquantized(files, stored, {num_experts, spec.columns, height})
                        .slice(expert * spec.columns, spec.columns);
    return weight;
  }
  if (spec.columns % kFp4Block != 0) {
    refuse(
        "{}: tensor {}_blocks is in MXFP4, and config.json implies rows of {}, which is no "
        "multiple "
        "of 32: use the config that came with the weights",
        files.folder().string(), stored, spec.columns);
  }
  const int64_t width = spec.columns / kFp4Block;
  const HostTensor codes =
      files.get_bytes(stored + "_blocks", {num_experts, height, width, kFp4Block / 2});
  weight.values = HostTensor{DType::mxfp4, num_experts * height, spec.columns, codes.bytes}.slice(
      expert * height, height);
  weight.scales = {files.get_bytes(stored + "_scales", {num_experts, height, width})
                       .slice(expert * height, height)};
  return weight;
}

HostTensor copy_interleaved(const HostWeight& weight, const Slice& slice,
                            std::span<std::byte> bytes, int num_threads) {
  const HostTensor& stored = weight.values;
  const Interleaving& rows = weight.interleaving.value();
  const HostTensor copy{stored.type, slice.rows.count, slice.columns.count, bytes};
  if (stored.type != DType::mxfp4) {
    with_elements(stored.type, stored.bytes.data(), [&]<typename T>(const T* elements) {
      copy_transposed(elements, stored.columns, rows, slice, reinterpret_cast<T*>(bytes.data()),
                      num_threads);
    });
    return copy;
  }
  expect(slice.columns.first % kFp4Block == 0 && copy.columns % kFp4Block == 0, "whole blocks");
  const HostTensor& exponents = weight.scales.value().grid;
  const Range blocks{slice.columns.first / kFp4Block, copy.columns / kFp4Block};
  const Range codes = blocks.times(kFp4Block / 2);
  parallel_for(num_threads, copy.rows, [&](int64_t row, int) {
    const int64_t from = rows.stored(slice.rows.first + row);
    std::memcpy(&bytes[row * codes.count], &stored.slice(from, 1).bytes[codes.first], codes.count);
    std::memcpy(&bytes[copy.rows * codes.count + row * blocks.count],
                &exponents.slice(from, 1).bytes[blocks.first], blocks.count);
  });
  return copy;
}

}  // namespace sfi
