// Lower bounds on time. Costs are added only where the engine cannot overlap them, and what may be
// nothing, such as the gather, counts as nothing. docs/sizing.md has the formulas.
#pragma once

#include <optional>
#include <string_view>

#include "kvstore/tier_sizes.h"
#include "measure/plan/hardware.h"
#include "model/outline.h"
#include "model/split.h"
#include "worker/options.h"

namespace sfi {

struct Workload {
  int64_t context = 0;  // tokens in each sequence
  int64_t batch = 1;    // sequences decoding at once, with no prefix in common
  int32_t gap = 1;      // steps from one slow step to the next
  SfiOptions options;
  std::optional<int64_t> max_chunk_rows;
  double acceptance = 0.9;  // of each draft in exact mode
};

// A time, and what takes the most of it.
struct Bound {
  double seconds = 0;
  std::string_view limit;
};

struct Speed {
  Bound prefill;  // of one sequence, alone
  Bound token;    // from one token of a sequence to its next, on average
};

// The arguments must outlive it.
class Bounds {
 public:
  Bounds(const ModelOutline& model, const Hardware& hardware, const Workload& work, int num_ranks,
         const Split& split = {});

  // Of this engine, whose ranks have tiers of `pages` that hold the workload.
  Speed engine(Mode mode, const ByTier& pages) const;
  // What all ranks send round their rings in one sequence's slow step.
  int64_t ring_bytes(Mode mode) const;

  // Of an ideal dense engine that splits each layer's heads and matrices between the ranks.
  Speed tensor_parallel() const;
  // Into how many parts it cuts the weights, and the KV. A head cannot be cut.
  int weight_parts() const { return std::min(all_ranks_, whole_heads_.num_heads); }
  int kv_parts() const { return std::min(all_ranks_, whole_heads_.num_kv_heads); }

 private:
  class Costs;

  Bounds(const ModelOutline& model, const ModelConfig& own, const Hardware& hardware,
         const Workload& work, int num_ranks, const Split& split);

  Bound weights(double num_rows, double bytes, int parts) const;
  double step_bytes(const ParameterCounts& counts) const;
  Bound own_weights(double num_rows) const;
  Bound attention(double num_tokens, int32_t num_rows = 1) const;
  Bound states(double num_sequences) const;
  Bound streaming(double cold_tokens, double disk_tokens) const;

  int64_t query_bytes() const;
  int64_t partial_bytes() const;
  int64_t candidate_bytes() const;
  bool selects(Mode mode) const;
  double slowest_bandwidth() const;
  double lap_seconds(double bytes) const;
  double ring_seconds() const;
  double collect_seconds() const;
  double all_reduce_seconds(double bytes, int parts) const;
  Bound reductions(double num_rows, int num_layers) const;

  Bound prefill(const ByTier& pages) const;
  Costs slow_step(Mode mode, const ByTier& pages, int32_t num_rows = 1) const;
  Costs fast_step(Mode mode) const;
  Bound exact_token(const ByTier& pages) const;

  const Hardware& hardware_;
  const Workload& work_;
  const Split split_;
  const int all_ranks_, all_hosts_, num_groups_, num_layers_;
  const int paged_layers_;  // those of full attention
  const HeadShape whole_heads_;
  const ParameterCounts whole_parameters_;
  const double context_, batch_;
  const double hidden_size_, layer_weight_bytes_, table_weight_bytes_, prefill_flops_;
  const double skipped_flops_;
  // These are of one ring, and of one member's share of the model.
  const int num_ranks_, num_hosts_;
  const HeadShape heads_;
  const ParameterCounts parameters_;
  const double token_bytes_, pair_flops_, state_bytes_;
};

}  // namespace sfi
