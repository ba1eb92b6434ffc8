#include "model/fp8_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/parallel.h"
#include "common/sizes.h"
#include "common/utf8.h"

namespace sfi {
namespace {

constexpr const char* kUseAnother = "use the model's FP8, bf16, f16 or f32 checkpoint";

Fp8Blocks read_blocks(const std::optional<JsonField>& shape) {
  if (!shape) return {};
  const std::vector<int32_t> sides = shape->integers(1, 1 << 20);
  if (sides.size() != 2 || sides[1] < (1 << kLeastScaleShift) ||
      !std::has_single_bit(static_cast<uint32_t>(sides[1])))
    shape->reject_as_not("a block's rows and its columns, which are a power of two from 32 up");
  return {sides[0], sides[1]};
}

Fp8Blocks read_compressed_tensors(const JsonField& quantization) {
  for (const char* key : {"sparsity_config", "transform_config"}) {
    const auto field = quantization.find(key);
    if (field && !field->raw().empty() && field->string_or("format", "") != "dense")
      field->reject(fmt::format("is not supported: {}", kUseAnother));
  }
  Fp8Blocks blocks;
  const JsonField groups = quantization.at("config_groups");
  for (const std::string& name : groups.keys()) {
    const std::optional<JsonField> weights = groups.at(name).find("weights");
    if (!weights) continue;
    const std::string strategy = weights->string_or("strategy", "tensor");
    if (weights->string_or("type", "int") != "float" ||
        weights->integer_or("num_bits", 8, 1, 64) != 8 || !weights->boolean_or("symmetric", true) ||
        (strategy != "tensor" && strategy != "channel" && strategy != "block")) {
      weights->reject(fmt::format(
          "is not symmetric 8-bit floats with tensor, channel or block scales: {}", kUseAnother));
    }
    if (strategy != "block") continue;
    const Fp8Blocks own = read_blocks(weights->at("block_structure"));
    if (blocks.rows != 0 && (own.rows != blocks.rows || own.columns != blocks.columns))
      weights->at("block_structure").reject_as_not("the same in every group");
    blocks = own;
  }
  return blocks;
}

void check_scales(const TensorFiles& files, const std::string& name, const HostTensor& grid) {
  with_elements(grid.type, grid.bytes.data(), [&](const auto* elements) {
    for (int64_t i = 0; i < grid.rows * grid.columns; ++i) {
      if (std::abs(to_float(elements[i])) < kFp8ScaleLimit) continue;
      refuse("{}: tensor {} holds the scale {}, and scales must be below {}: download it again",
             files.folder().string(), name, to_float(elements[i]), kFp8ScaleLimit);
    }
  });
}

}  // namespace

Fp8Blocks read_quantization(const JsonField& quantization) {
  const std::string method = quantization.string_or("quant_method", "method not named");
  if (method == "compressed-tensors") return read_compressed_tensors(quantization);
  if (method != "fp8" && method != "fbgemm_fp8") {
    quantization.reject(
        fmt::format("says that the weights are quantised ({}), and only FP8 and gpt-oss's MXFP4 "
                    "are supported: {}",
                    excerpt(method), kUseAnother));
  }
  if (quantization.string_or("fmt", "e4m3") != "e4m3") quantization.at("fmt").reject_as_not("e4m3");
  return read_blocks(quantization.find("weight_block_size"));
}

float StoredScales::at(int64_t row, int64_t column) const {
  const int64_t index = (first_row + row) / block_rows * grid.columns + column / block_columns;
  return with_elements(grid.type, grid.bytes.data(),
                       [&](const auto* elements) { return to_float(elements[index]); });
}

StoredScales find_scales(TensorFiles& files, const Fp8Blocks& blocks, const std::string& name,
                         int64_t num_stacked, int64_t index, int64_t rows, int64_t columns) {
  const std::string own = name + (files.contains(name + "_scale") ? "_scale" : "_scale_inv");
  if (!files.contains(own)) {
    refuse("{}: tensor {} is F8_E4M3, and has no {}_scale or {}: download the checkpoint again",
           files.folder().string(), name, name, own);
  }
  const std::vector<int64_t> shape = files.shape_of(own);
  const HostTensor all = files.get(own, shape);
  const int64_t count = all.rows * all.columns;
  if (count == 1) index = 0;
  std::vector<Fp8Blocks> layouts{{rows, columns}, {1, columns}};
  if (blocks.rows != 0) layouts.insert(layouts.begin(), blocks);
  for (const auto& [block_rows, block_columns] : layouts) {
    const int64_t height = ceil_div(rows, block_rows), width = ceil_div(columns, block_columns);
    if (count != (count == 1 ? 1 : num_stacked) * height * width ||
        (width > 1 && all.columns != width) || all.type == DType::fp8)
      continue;
    const HostTensor grid =
        HostTensor{all.type, count / width, width, all.bytes}.slice(index * height, height);
    check_scales(files, own, grid);
    return {grid, block_rows, block_columns, 0, blocks.scale_shift()};
  }
  refuse(
      "{}: tensor {} has shape {}, which is not a float for the whole matrix, for each of its {} "
      "rows "
      "or for each block that config.json names: use the config that came with the weights",
      files.folder().string(), own, excerpt(fmt::format("{}", shape)), rows);
}

int fp8_scale_shift(const StoredScales& scales, const Range& columns) {
  if (scales.row_shift == kScalePerRow) return kScalePerRow;
  const int shift =
      std::min(scales.row_shift, std::countr_zero(static_cast<uint64_t>(columns.first)));
  if (shift < kLeastScaleShift) {
    refuse(
        "a rank's part of an FP8 matrix would start at column {}, which is no multiple of 32: "
        "lower "
        "--tensor-parallel",
        columns.first);
  }
  return shift;
}

// The kernels take the code for NaN as a number, so a row that has it gets NaN for its scales.
HostTensor copy_fp8(const HostTensor& stored, const StoredScales& scales, const Range& rows,
                    const Range& columns, std::span<std::byte> bytes, int num_threads) {
  const int shift = fp8_scale_shift(scales, columns);
  const int64_t width = scales_per_row(columns.count, shift);
  auto* own = reinterpret_cast<float*>(&bytes[scaled_padding(rows.count * columns.count)]);
  parallel_for(num_threads, rows.count, [&](int64_t row, int) {
    const std::byte* from = &stored.bytes[(rows.first + row) * stored.columns + columns.first];
    const int64_t count = columns.count;
    std::memcpy(&bytes[row * count], from, count);
    uint8_t highest = 0;
#pragma omp simd reduction(max : highest)
    for (int64_t i = 0; i < count; ++i)
      highest = std::max(highest, static_cast<uint8_t>(static_cast<uint8_t>(from[i]) & 0x7FU));
    for (int64_t i = 0; i < width; ++i) {
      own[row * width + i] =
          highest == 0x7F ? NAN : scales.at(rows.first + row, columns.first + (i << shift));
    }
  });
  return {DType::fp8, rows.count, columns.count, bytes, shift};
}

HostTensor widen_fp8(const HostTensor& stored, const StoredScales& scales,
                     std::span<std::byte> bytes) {
  const auto* elements = reinterpret_cast<const Fp8*>(stored.bytes.data());
  auto* values = reinterpret_cast<float*>(bytes.data());
  for (int64_t i = 0; i < stored.rows * stored.columns; ++i)
    values[i] = to_float(elements[i]) * scales.at(i / stored.columns, i % stored.columns);
  return {DType::f32, stored.rows, stored.columns, bytes};
}

}  // namespace sfi
