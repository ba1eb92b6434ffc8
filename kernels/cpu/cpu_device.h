#pragma once

#include <memory>

#include "kernels/cpu/expert_mixer.h"
#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/tuned.h"

namespace sfi::cpu {

// The CPU back end. It replaces PlainDevice's costly operations with tuned kernels.
class CpuDevice : public PlainDevice {
 public:
  CpuDevice(const KernelSet& kernels, int num_threads)
      : PlainDevice(num_threads), kernels_(kernels) {}

  std::string description() const override;
  DeviceLimits measure_limits(DeviceBytes scratch) override;

  void linear(const LinearArgs& args) override { cpu::linear(context_, args); }
  void mix_experts(const ExpertArgs& args) override { experts_.mix(context_, args); }
  void apply_gates(const GateArgs& args) override;
  void run_delta(const DeltaArgs& args) override;
  void attend(const AttentionArgs& args) override;
  void score_blocks(const ScoreBlocksArgs& args) override;
  void sum_logits(const SumLogitsArgs& call) override;
  void weigh_candidates(const WeighArgs& call) override;
  void score_candidates(const ScoreArgs& call) override;
  void sum_heads(const SumHeadsArgs& call) override;
  void score_apart(const ScoreApartArgs& call) override;
  void pick_candidates(const PickArgs& args) override;
  void sketch(const SketchArgs& args) override;
  void choose_recalled(const ChooseRecalledArgs& args) override;
  void attend_recalled(const AttendRecalledArgs& args) override;

 private:
  // Leaves each score in the first line of its list.
  void write_scores(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums);
  // Writes each list's best from its first line. With `all_sums`, that line holds the evidence.
  void find_best(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums,
                 DeviceSpan<RankedCandidate> best);

  KernelSet kernels_;
  Scratch shared_;
  const Context context_{kernels_, threads(), shared_};
  ExpertMixer experts_;
};

// Makes a CpuDevice with the fastest kernels that this processor supports, or with those that
// SFI_CPU_KERNELS names.
std::unique_ptr<Device> make_cpu_device(int num_threads);

}  // namespace sfi::cpu
