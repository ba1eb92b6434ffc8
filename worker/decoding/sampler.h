#pragma once

#include <vector>

#include "comm/group.h"
#include "kernels/device_array.h"

namespace sfi {

// Turns rows of logits into tokens. In a group, each member has its own part of every row, and all
// get the same tokens.
class Sampler {
 public:
  // `config` is this member's share. Only the first `num_tokens` ids are ever sampled.
  Sampler(Device& device, Group& group, const ModelConfig& config, int64_t num_tokens);

  // Only this allocates or uploads.
  void prepare(const std::vector<SampleRow>& rows, const std::vector<LogitEdit>& edits = {},
               const std::vector<uint32_t>& masks = {});
  // A number below 8 that is the same whenever `run` queues the same operations for as many rows.
  int64_t key() const { return int{draws_} | int{has_top_k_} << 1 | int{has_top_p_} << 2; }
  void run(const Rows& logits);
  // Waits for the device.
  std::vector<Sampled> read();

 private:
  void run_in_group(const Rows& logits);

  Device& device_;
  Group& group_;
  const Range vocabulary_;
  const int64_t num_tokens_;
  std::vector<SampleRow> host_rows_;
  bool draws_ = false, has_top_k_ = false, has_top_p_ = false;  // in any row, in a group

  DeviceArray<SampleRow> rows_{device_};
  DeviceArray<LogitEdit> edits_{device_};
  DeviceArray<uint32_t> masks_{device_};
  DeviceArray<Sampled> results_{device_};
  // Only a group uses these: see SampleShareArgs.
  DeviceArray<float> weights_{device_};
  DeviceArray<Cutoff> cutoffs_{device_};
  DeviceArray<ShareSample> samples_{device_};
  DeviceArray<Cutoff::Mass> bins_{device_};
};

}  // namespace sfi
