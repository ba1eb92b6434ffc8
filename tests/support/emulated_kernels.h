// The second builds of the CPU's kernels, which run on any processor.
#pragma once

#include "kernels/cpu/kernel_set.h"

namespace sfi::cpu {

MatrixKernels emulated_avx512_bf16_kernels();
MatrixKernels emulated_amx_kernels(const MatrixKernels& pairs);

}  // namespace sfi::cpu
