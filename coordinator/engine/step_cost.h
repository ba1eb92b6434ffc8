#pragma once

#include <cstdint>
#include <optional>

#include "kvstore/cold_reads.h"
#include "model/config.h"

#include "kernels/device.h"

namespace sfi {

// What a model's steps must read and compute, on all ranks together.
struct ModelCost {
  double weight_bytes = 1;
  double token_bytes = 1;     // of KV
  double row_flops = 1;       // in the layers' matrix products
  double pair_flops = 1;      // for a row to attend to a token
  double unchosen_bytes = 0;  // of the weights: the experts that one row does not choose
  double unchosen_share = 0;  // of a layer's experts
  double refresh_bytes = 0;   // that the Selector moves for each token

  // `step_bytes` is HostWeights::bytes_per_step, which tells how wide the weights are.
  static ModelCost of(const ModelConfig& config, int64_t step_bytes);
};

struct Work {
  double bytes = 0;
  double flops = 0;
  double disk_bytes = 0;  // of those bytes

  Work operator+(const Work& other) const {
    return {bytes + other.bytes, flops + other.flops, disk_bytes + other.disk_bytes};
  }
};

// Predicts a slow step's time, as a cost for each byte that it reads plus one for each operation,
// or the time that the disk takes meanwhile if that is longer. It learns all three from the steps
// that have run.
class StepCost {
 public:
  // `memory_tokens` is the most that the tiers above the disk hold.
  explicit StepCost(const ModelCost& model, int num_ranks = 1, int64_t memory_tokens = INT32_MAX)
      : model_(model),
        num_ranks_(num_ranks),
        memory_tokens_(memory_tokens),
        first_on_disk_(memory_tokens) {}

  // Takes these speeds as certain.
  void fix(const DeviceLimits& speeds);

  // What a step with a chunk does, and what rows from `position` on add to it.
  Work weights() const { return {model_.weight_bytes, 0}; }
  Work rows(int64_t position, int64_t num_rows) const;
  // A step's `work` less the experts that none of its rows chooses, if they choose evenly.
  Work without_unchosen(Work work, int64_t num_rows) const;
  // The Selector and the gather, which at worst replaces the whole support.
  Work refresh(int64_t length, int64_t support) const;
  double seconds(const Work& work) const;
  // Of a step whose one row reads `num_tokens`.
  double decoding_seconds(int64_t num_tokens) const {
    return seconds(without_unchosen(weights() + rows(num_tokens, 0), 1));
  }

  // Of a step with one chunk at `position`, whatever its size.
  double fixed_seconds(int64_t position) const { return seconds(weights() + rows(position, 0)); }
  // Of that many rows, without the fixed cost.
  double row_seconds(int64_t position, int64_t num_rows) const;
  // The most rows whose `row_seconds` are within `seconds`.
  int64_t rows_within(int64_t position, double seconds) const;
  // A smaller chunk would spend most of its step on the fixed cost, or leave ranks idle.
  int64_t least_chunk_rows(int64_t position) const;

  // Below 1 by as much as the cost of arithmetic, against that of reading, is still in doubt.
  double least_row_share() const;

  // For each row of a fast step, if any has been timed lately.
  std::optional<double> fast_seconds() const { return fast_seconds_; }
  void observe_fast(double seconds_per_row);

  void observe(const Work& work, double measured_seconds, const ColdReads& reads);

 private:
  double busy_seconds(const Work& work) const;
  void observe_busy(const Work& work, double measured_seconds);

  ModelCost model_;
  int num_ranks_;
  int64_t memory_tokens_;
  int64_t first_on_disk_;  // a position, much the same for all sequences
  double seconds_per_disk_byte_ = 1 / 1e9;
  std::optional<double> fast_seconds_;
  int64_t slow_steps_since_fast_ = 0;
  // A small CPU's, so that the first chunks are too short rather than too long.
  double seconds_per_byte_ = 1 / 20e9;
  double seconds_per_flop_ = 1 / 100e9;
  // Of their logarithms. A machine that is faster at one is mostly faster at the other.
  double byte_variance_ = 9.5, flop_variance_ = 9.5, covariance_ = 9;
};

}  // namespace sfi
