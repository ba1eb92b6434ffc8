// Checkpoints whose matrices are stored in FP8 (E4M3), with scales in other tensors.
#pragma once

#include <optional>

#include "common/range.h"
#include "model/config.h"
#include "model/safetensors.h"

namespace sfi {

// Reads config.json's `quantization_config`, and refuses any but FP8.
Fp8Blocks read_quantization(const JsonField& quantization);

// A matrix's scales as the checkpoint holds them. Each multiplies one block of elements.
struct StoredScales {
  HostTensor grid;
  int64_t block_rows = 1, block_columns = 1;
  int64_t first_row = 0;         // of the matrix, within the fused one that the grid covers
  int row_shift = kScalePerRow;  // that the copy may have at most

  float at(int64_t row, int64_t column) const;
};

// The stored tensor `name` is `num_stacked` matrices of `rows` by `columns`. Returns the scales of
// the one at `index`. Throws InputError if they are missing, or fit no known layout.
StoredScales find_scales(TensorFiles& files, const Fp8Blocks& blocks, const std::string& name,
                         int64_t num_stacked, int64_t index, int64_t rows, int64_t columns);

// The `scale_shift` of a copy of these columns: no run of its columns may cross a stored block.
int fp8_scale_shift(const StoredScales& scales, const Range& columns);

// Copies part of a stored matrix into the form that the kernels take, where each row has its own
// scales. `bytes` is `matrix_bytes` long and aligned for floats.
HostTensor copy_fp8(const HostTensor& stored, const StoredScales& scales, const Range& rows,
                    const Range& columns, std::span<std::byte> bytes, int num_threads);

// The whole matrix in f32, for a tensor that the kernels do not take in FP8.
HostTensor widen_fp8(const HostTensor& stored, const StoredScales& scales,
                     std::span<std::byte> bytes);

}  // namespace sfi
