// Whether a workload fits on some hardware, and how fast it could run there.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/engine/kv_budget.h"
#include "kvstore/default_sizes.h"
#include "measure/plan/bounds.h"

namespace sfi {

struct SizingQuestion {
  ModelOutline model;
  Hardware hardware;
  Workload work;
  KvSizes kv;
  int num_ranks = 1;
  std::optional<int> group_size;
};

// For one layout of the ranks. A speed is empty if the workload does not fit.
struct Estimate {
  int num_ranks;
  Split split;
  int64_t weight_bytes;  // on each rank
  KvBudget budget;
  std::string obstacle;  // why `sfi` is empty, and the remedy
  bool spills = false;   // out of device memory, in `sfi` mode
  bool exact_spills = false;
  int32_t recall = 0;        // the option, or 0 if a sequence's sketch does not fit
  int64_t sketch_bytes = 0;  // of one sequence in `sfi` mode, on its decoding rank
  std::optional<Speed> exact, sfi, dense, tensor_parallel;
  int64_t sfi_ring_bytes = 0, dense_ring_bytes = 0;  // in one sequence's slow step
};

Estimate estimate(const SizingQuestion& asked, int num_ranks, const Split& split);

struct Sizing {
  static constexpr int kMostRanks = 1024;
  static constexpr double kLeastGain = 1.1;  // for more ranks to count as helping

  SizingQuestion question;
  Estimate asked;      // in groups of the size that was given, or that the server would choose
  std::string reason;  // for that choice
  // At the ranks asked for, and at powers of two until more no longer help. Each has the groups
  // that decode fastest in `sfi` mode, among those no larger than any size that was given.
  std::vector<Estimate> by_ranks;
  // The fewest ranks that no others beat by `kLeastGain`, in `sfi` mode. Empty if none fit.
  std::optional<int> prefill_ranks, decode_ranks;

  // Throws InputError for a question that makes no sense.
  static Sizing of(const SizingQuestion& question);
};

}  // namespace sfi
