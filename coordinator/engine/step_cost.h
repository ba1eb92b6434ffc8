#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/device.h"
#include "kvstore/cold_reads.h"
#include "model/split.h"
#include "model/weights.h"

namespace sfi {

// What a model's steps must read and compute, on all ranks together.
struct ModelCost {
  double weight_bytes = 1;
  double token_bytes = 1;     // one token's KV
  double row_flops = 1;       // one row's matrix products, in all layers
  double pair_flops = 1;      // for a row to attend to a token
  double unchosen_bytes = 0;  // the weights of the experts that one row does not choose
  double unchosen_share = 0;  // the fraction of experts that one row does not choose
  double refresh_bytes = 0;   // what the Selector moves for each token of context
  std::vector<Mixer> mixers{Mixer::full};  // by layer

  // `config` and `weights` are one member's share.
  static ModelCost of(const ModelConfig& config, const HostWeights& weights,
                      const Split& split = {});
};

struct Work {
  double bytes = 0;
  double flops = 0;
  double disk_bytes = 0;  // the part of `bytes` that comes from the disk

  Work operator+(const Work& other) const {
    return {bytes + other.bytes, flops + other.flops, disk_bytes + other.disk_bytes};
  }
  // With only this share of its reading.
  Work reading(double share) const { return {bytes * share, flops, disk_bytes * share}; }
};

// The part of a decoding step's work that its drafts cause.
struct Checking {
  int64_t num_sequences = 0, num_drafts = 0;
  double flops = 0;          // of the drafts' rows
  double refresh_bytes = 0;  // of the Selector and the gather
};

// Predicts a slow step's time as a cost per byte read plus a cost per flop, or as the time of the
// overlapping disk reads if that is longer. All three costs are learned from measured steps.
//
// Kernels for a few rows are less efficient than those for a prefill, by a factor that depends on
// the count. So steps that check drafts teach a factor for each size of step, and one for the
// refresh.
class StepCost {
 public:
  // `memory_tokens` is the most that the tiers above the disk hold.
  explicit StepCost(const ModelCost& model, int num_ranks = 1, int64_t memory_tokens = INT32_MAX)
      : model_(model),
        num_ranks_(num_ranks),
        memory_tokens_(memory_tokens),
        first_on_disk_(memory_tokens) {}

  // Sets the costs from these speeds, with no uncertainty.
  void fix(const DeviceLimits& speeds);

  // A step's work is reading the weights once, plus `rows` for each of its spans.
  Work weights() const { return {model_.weight_bytes, 0}; }
  Work rows(int64_t position, int64_t num_rows) const;
  // A step of one chunk, through some of the layers. Its attention costs `attention_share` of dense
  // attention.
  Work chunk(const Range& rows, const Range& layers, double attention_share = 1) const;
  int32_t num_layers() const { return static_cast<int32_t>(model_.mixers.size()); }
  // Into how many even parts a chunk's attention can be cut.
  int64_t most_parts() const { return std::max<int64_t>(count_paged({0, num_layers()}), 1); }
  // Subtracts the weights of experts that no row of the step chooses, assuming uniform routing.
  Work without_unchosen(Work work, int64_t num_rows) const;
  // The work of the Selector and the gather, assuming that the whole support is replaced.
  Work refresh(int64_t length, int64_t support) const;
  double seconds(const Work& work) const;
  // The time of a step with one row that attends to `num_tokens`.
  double decoding_seconds(int64_t num_tokens) const {
    return seconds(without_unchosen(weights() + rows(num_tokens, 0), 1));
  }

  // The time that a step with one chunk at `position` takes regardless of the chunk's size.
  double fixed_seconds(int64_t position) const { return seconds(weights() + rows(position, 0)); }
  // The time that `num_rows` rows add to that fixed time.
  double row_seconds(int64_t position, int64_t num_rows) const;
  // The most rows whose `row_seconds` are within `seconds`.
  int64_t rows_within(int64_t position, double seconds) const;
  // A smaller chunk would spend most of its step on the fixed cost, or leave ranks idle.
  int64_t least_chunk_rows(int64_t position) const;

  // The work of a span of `num_drafts` drafts, and of its refresh, scaled by the learned factors.
  Work checked_rows(int64_t position, int64_t num_drafts, int64_t num_sequences) const;
  double refresh_seconds(int64_t length, int64_t support) const {
    return refresh_factor_ * seconds(refresh(length, support));
  }
  // The time per row of a fast step, if one was measured recently.
  std::optional<double> fast_seconds() const { return fast_seconds_; }
  void observe_fast(double seconds_per_row);

  void observe(const Work& work, double measured_seconds, const ColdReads& reads,
               const Checking& checking = {});

 private:
  int64_t count_paged(const Range& layers) const;
  double draft_factor(size_t size_class) const;
  void observe_checking(const Work& work, double measured_seconds, const Checking& checking);
  double busy_seconds(const Work& work) const;
  void observe_busy(const Work& work, double measured_seconds);

  ModelCost model_;
  int num_ranks_;
  int64_t memory_tokens_;
  int64_t first_on_disk_;  // where a context's pages start to be on disk; about the same for all
  double seconds_per_disk_byte_ = 1 / 1e9;
  std::optional<double> fast_seconds_;
  int64_t slow_steps_since_fast_ = 0;
  std::array<std::optional<double>, 24> draft_factors_;  // by size of step, once one was timed
  double refresh_factor_ = 1;
  // The initial costs are a small CPU's, so that the first chunks are too short and not too long.
  double seconds_per_byte_ = 1 / 20e9;
  double seconds_per_flop_ = 1 / 100e9;
  // The uncertainty of the costs' logarithms. They covary: a fast machine tends to be fast at both.
  double byte_variance_ = 9.5, flop_variance_ = 9.5, covariance_ = 9;
};

}  // namespace sfi
