#pragma once

#include <memory>

#include "kernels/cpu/expert_mixer.h"
#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/tuned.h"

namespace sfi::cpu {

// The CPU, with tuned kernels for the operations that take the time.
class CpuDevice : public PlainDevice {
 public:
  CpuDevice(const KernelSet& kernels, int num_threads)
      : PlainDevice(num_threads), kernels_(kernels) {}

  std::string description() const override;
  DeviceLimits measure_limits(DeviceBytes scratch) override;

  void linear(const LinearArgs& args) override;
  void mix_experts(const ExpertArgs& args) override;
  void attend(const AttentionArgs& args) override;
  void sum_logits(const SumLogitsArgs& call) override;
  void weigh_candidates(const WeighArgs& call) override;
  void score_candidates(const ScoreArgs& call) override;
  void pick_candidates(const PickArgs& args) override;

 private:
  Context context() { return {kernels_, threads(), shared_}; }

  KernelSet kernels_;
  Scratch shared_;
  ExpertMixer experts_;
};

// With the fastest kernels that this processor runs.
std::unique_ptr<Device> make_cpu_device(int num_threads);

}  // namespace sfi::cpu
