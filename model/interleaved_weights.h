// Experts as gpt-oss stores them: the rows of the gate and of the up matrix alternate, and a matrix
// is either transposed or in MXFP4.
#pragma once

#include "model/split.h"
#include "model/weights.h"

namespace sfi {

// One expert's matrix and bias, from the tensor `stored`, which holds `num_experts` of them.
HostWeight find_interleaved(TensorFiles& files, const std::string& stored, const TensorName& name,
                            const TensorSpec& spec, int64_t num_experts);

// Copies part of such a matrix into plain rows of the same type. `bytes` is `matrix_bytes` long.
HostTensor copy_interleaved(const HostWeight& weight, const Slice& slice,
                            std::span<std::byte> bytes, int num_threads);

}  // namespace sfi
