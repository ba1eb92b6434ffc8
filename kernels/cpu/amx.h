// Intel's Advanced Matrix Extensions, for products of many rows.
#pragma once

#include "kernels/cpu/kernel_set.h"

namespace sfi::cpu {

// `pairs`, which lay out the operands, with their products on tiles. Empty if this processor or
// its operating system does not give them.
std::optional<MatrixKernels> amx_kernels(const MatrixKernels& pairs);

// Multiplies the same matrices with both, for a few milliseconds. Returns why `tiles` must not take
// the place of `f32`, or nothing if they give the same results faster.
std::optional<std::string> find_fault_of_tiles(const MatrixKernels& tiles,
                                               const MatrixKernels& f32);

}  // namespace sfi::cpu
