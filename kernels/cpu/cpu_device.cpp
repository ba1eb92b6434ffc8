#include "kernels/cpu/cpu_device.h"

#include "kernels/cpu/limits.h"

namespace sfi::cpu {

std::string CpuDevice::description() const {
  return fmt::format("CPU, {}, {} thread{}", kernels_.name(), num_threads(),
                     num_threads() == 1 ? "" : "s");
}

DeviceLimits CpuDevice::measure_limits(DeviceBytes scratch) {
  return measure_cpu_limits(*this, scratch, threads(), &kernels_);
}

void CpuDevice::linear(const LinearArgs& args) { cpu::linear(context(), args); }

void CpuDevice::mix_experts(const ExpertArgs& args) { experts_.mix(context(), args); }

void CpuDevice::attend(const AttentionArgs& args) {
  if (args.heads.head_dim % kSizeMultiple == 0) {
    cpu::attend(context(), args);
  } else {
    PlainDevice::attend(args);
  }
}

void CpuDevice::sum_logits(const SumLogitsArgs& call) {
  cpu::sum_logits(context(), call.selector, call.lse);
}

void CpuDevice::weigh_candidates(const WeighArgs& call) {
  cpu::weigh_candidates(context(), call.selector, call.all_lse, call.sums);
}

void CpuDevice::score_candidates(const ScoreArgs& call) {
  const auto& [args, all_sums, best] = call;
  if (!args.options.ranks_by_evidence()) cpu::score_candidates(context(), args, all_sums);
  find_best_candidates(context(), args, all_sums, best);
}

void CpuDevice::pick_candidates(const PickArgs& args) { cpu::pick_candidates(context(), args); }

std::unique_ptr<Device> make_cpu_device(int num_threads) {
  const std::vector<KernelSet> sets = supported_kernel_sets();
  if (sets.empty()) return std::make_unique<PlainDevice>(num_threads);
  return std::make_unique<CpuDevice>(sets.front(), num_threads);
}

}  // namespace sfi::cpu
