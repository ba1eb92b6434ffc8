// Tests the devices and links at hand against the CPU's results.
#pragma once

#include "comm/links.h"
#include "measure/check/checked_device.h"
#include "model/int8_weights.h"

namespace sfi {

struct CheckSize {
  HeadShape heads;
  int num_layers = 1;
  int32_t prompt_tokens = 40;  // after a page of synthetic KV on each rank
  bool has_experts = false;
  WeightType weights = WeightType::stored;
  bool is_fp8 = false;
  bool is_mxfp4 = false;
  Mixer first_mixer = Mixer::full;  // any other needs two layers
  bool tries_sparse_prefill = false;
};

// What a check runs on.
struct CheckedRanks {
  Device& device;
  ControlChannel& control;
  int group_size = 1;
  std::function<std::unique_ptr<Links>(const Split&)> connect;
};

// Runs a small random model across the ranks twice: first comparing each operation with the CPU's
// plain loops, then at full speed, where it must give the same tokens. Every rank calls it, and
// gets its own results by kernel name.
std::map<std::string, Agreement> check_kernels(const CheckedRanks& ranks, const CheckSize& size);

// Throws InputError naming the kernels that disagree.
void require_agreement(const Device& device, const std::map<std::string, Agreement>& agreements);

}  // namespace sfi
