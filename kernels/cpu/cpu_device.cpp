#include "kernels/cpu/cpu_device.h"

#include "common/log.h"
#include "common/machine.h"
#include "common/utf8.h"
#include "kernels/cpu/amx.h"
#include "kernels/cpu/limits.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

// Intel's `vdpbf16ps` does half the arithmetic of its f32 instructions in the same time.
bool is_fast_on_pairs() {
#ifdef __x86_64__
  return !__builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace

std::string CpuDevice::description() const {
  return fmt::format("CPU, {}, {} thread{}", kernels_.name(), num_threads(),
                     num_threads() == 1 ? "" : "s");
}

DeviceLimits CpuDevice::measure_limits(DeviceBytes scratch) {
  return measure_cpu_limits(*this, scratch, threads(), &kernels_);
}

void CpuDevice::apply_gates(const GateArgs& args) {
  threads().for_ranges(args.values.count, kBlockRows, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t i = begin * args.runs.count; i < end * args.runs.count; ++i) {
      const int64_t row = i / args.runs.count, first = i % args.runs.count * args.runs.size;
      float* values = row_of(args.values, row) + first;
      if (args.runs.share_gate) {
        const float factor = gate_factor(args, row, first);
        for (float& value : std::span(values, args.runs.size)) value *= factor;
      } else {
        kernels_.vector.apply_gates(args.activation,
                                    row_of(args.gates, row) + args.runs.gate_of(first),
                                    args.runs.size, values);
      }
    }
  });
}

void CpuDevice::run_delta(const DeltaArgs& args) {
  const DeltaShape& shape = args.shape;
  if (shape.key_dim % kMostLanes != 0 || shape.value_dim % kMostLanes != 0) {
    PlainDevice::run_delta(args);
    return;
  }
  threads().for_each(
      args.runs.size() * shape.num_value_heads(), [&](int64_t task, Scratch& scratch) {
        const DeltaRun& run = args.runs.address()[task / shape.num_value_heads()];
        if (run.num_rows == 0) return;
        kernels_.vector.run_delta(kernels_.vector.f32,
                                  {args, run, static_cast<int32_t>(task % shape.num_value_heads()),
                                   scratch.get(DeltaTask::room_size(shape))});
      });
}

std::vector<KernelSet> supported_kernel_sets() {
  std::vector<KernelSet> sets;
  for (const VectorKernels& vector : supported_vector_kernels()) sets.push_back({vector});
  const std::optional<MatrixKernels> pairs = avx512_bf16_kernels();
  if (!pairs || sets.empty()) return sets;
  const VectorKernels widest = sets.front().vector;
  if (is_fast_on_pairs()) {
    sets.insert(sets.begin(), {widest, pairs});
  } else if (const std::optional<MatrixKernels> tiles = amx_kernels(*pairs)) {
    if (const std::optional<std::string> fault = find_fault_of_tiles(*tiles, widest.f32)) {
      log_warning("AMX is not used, since {}", *fault);
    } else {
      sets.insert(sets.begin(), {.vector = widest, .tiles = tiles});
    }
  }
  return sets;
}

std::unique_ptr<Device> make_cpu_device(int num_threads) {
  const std::vector<KernelSet> sets = supported_kernel_sets();
  if (sets.empty()) return std::make_unique<PlainDevice>(num_threads);
  const std::string wanted = environment_variable("SFI_CPU_KERNELS").value_or("");
  std::string names = "f32";
  for (const KernelSet& set : sets) {
    if (wanted.empty() || wanted == set.name() || (wanted == "f32" && !set.rounds_operands()))
      return std::make_unique<CpuDevice>(set, num_threads);
    names += ", " + set.name();
  }
  refuse("SFI_CPU_KERNELS is '{}': unset it, or choose one of {}", excerpt(wanted), names);
}

}  // namespace sfi::cpu
