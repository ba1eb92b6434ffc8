#include "model/own_weights.h"

#include <cstring>

#include "common/error.h"
#include "common/mapped_memory.h"
#include "common/parallel.h"
#include "common/sizes.h"
#include "model/interleaved_weights.h"

namespace sfi {
namespace {

constexpr int64_t kCopyAlignment = 64;

HostTensor copy_slice(const HostTensor& matrix, const Slice& slice, std::span<std::byte> bytes,
                      int num_threads) {
  const Range row_bytes = slice.columns.times(size_of(matrix.type));
  parallel_for(num_threads, slice.rows.count, [&](int64_t row, int) {
    std::memcpy(&bytes[row * row_bytes.count],
                &matrix.slice(slice.rows.first + row, 1).bytes[row_bytes.first], row_bytes.count);
  });
  return {matrix.type, slice.rows.count, slice.columns.count, bytes};
}

std::optional<HostTensor> cut_bias(const std::optional<HostTensor>& bias, const Slice& slice) {
  if (!bias || !slice.keeps_bias) return std::nullopt;
  const Range bytes = slice.rows.times(size_of(bias->type));
  return HostTensor{bias->type, 1, slice.rows.count, bias->bytes.subspan(bytes.first, bytes.count)};
}

HostTensor plus_one(const HostTensor& vector, std::span<std::byte> bytes) {
  with_elements(vector.type, vector.bytes.data(), [&](const auto* elements) {
    for (int64_t i = 0; i < vector.columns; ++i)
      reinterpret_cast<float*>(bytes.data())[i] = 1 + to_float(elements[i]);
  });
  return {DType::f32, 1, vector.columns, bytes};
}

// The size of a weight's copy, or 0 if it needs none.
int64_t copied_bytes(const HostWeight& weight, const OwnWeights::Options& options) {
  const auto& [spec, values, bias, scales, interleaving] = weight;
  const Slice slice = options.share.slice(spec);
  if (spec.is_router() || spec.is_vector()) {
    if (scales || spec.adds_one) return spec.size() * size_of(DType::f32);
    return slice.columns.count < spec.columns ? size_of(values.type, slice.columns.count) : 0;
  }
  if (values.type == DType::fp8) {
    return matrix_bytes(DType::fp8, slice.rows.count, slice.columns.count,
                        fp8_scale_shift(scales.value(), slice.columns));
  }
  const bool is_int8 = options.type == WeightType::int8 && !scales;
  if (!interleaving && !is_int8 && options.share.split.is_whole()) return 0;
  return matrix_bytes(is_int8 ? DType::int8 : values.type, slice.rows.count, slice.columns.count);
}

HostTensor copy_matrix(const HostWeight& weight, const Slice& slice, std::span<std::byte> bytes,
                       const OwnWeights::Options& options) {
  const auto& [spec, values, bias, scales, interleaving] = weight;
  const int num_threads = options.num_threads;
  const bool keeps_type = options.type == WeightType::stored || scales || spec.is_vector();
  if (spec.adds_one) return plus_one(values, bytes);
  if (interleaving && keeps_type) return copy_interleaved(weight, slice, bytes, num_threads);
  if (interleaving) {
    std::vector<std::byte> plain(matrix_bytes(values.type, slice.rows.count, slice.columns.count));
    return quantize(copy_interleaved(weight, slice, plain, num_threads), bytes, num_threads);
  }
  if (scales && spec.is_router()) return widen_fp8(values, *scales, bytes);
  if (scales) return copy_fp8(values, *scales, slice.rows, slice.columns, bytes, num_threads);
  if (keeps_type) return copy_slice(values, slice, bytes, num_threads);
  return quantize(values.slice(slice.rows.first, slice.rows.count), bytes, num_threads,
                  slice.columns);
}

}  // namespace

OwnWeights::OwnWeights(const HostWeights& stored, const Options& options) : weights_(stored) {
  const bool is_int8 = options.type == WeightType::int8;
  int64_t total = 0;
  for (const HostWeight& weight : stored.tensors)
    total += round_up(copied_bytes(weight, options), kCopyAlignment);
  if (total == 0) return;
  memory_ = map_memory(total, Touched::wholly);
  if (!memory_) {
    refuse(
        "cannot allocate {} for {} ({}): free some memory, or {}", format_bytes(total),
        is_int8 ? "int8 weights" : "this rank's share of the weights", system_reason(),
        is_int8 ? "leave out --weight-dtype" : "split them over more hosts with --tensor-parallel");
  }
  std::byte* next = memory_.get();
  for (HostWeight& weight : weights_.tensors) {
    const int64_t size = copied_bytes(weight, options);
    if (size == 0) continue;
    const Slice slice = options.share.slice(weight.spec);
    weight.values = copy_matrix(weight, slice, {next, static_cast<size_t>(size)}, options);
    weight.scales.reset();
    weight.interleaving.reset();
    weight.spec.adds_one = false;
    weight.bias = cut_bias(weight.bias, slice);
    weight.spec.rows = slice.rows.count;
    weight.spec.columns = slice.columns.count;
    next += round_up(size, kCopyAlignment);
    options.after_reading();
  }
}

}  // namespace sfi
