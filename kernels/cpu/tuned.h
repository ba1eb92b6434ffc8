// What CpuDevice's threaded kernels share.
#pragma once

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/threads.h"
#include "kernels/dense_ops.h"

namespace sfi::cpu {

struct Context {
  const KernelSet& kernels;
  Threads& threads;
  Scratch& shared;  // for what all threads of one operation read or write
};

void linear(const Context& context, const LinearArgs& args);

}  // namespace sfi::cpu
