// Compares the ways to divide some ranks into groups.
#pragma once

#include "measure/plan/sizing.h"

namespace sfi {

// The largest batch that stays in device memory, or one sequence if not even that does.
struct FullLoad {
  int64_t batch = 1;
  Speed speed;

  double tokens_per_second() const { return static_cast<double>(batch) / speed.token.seconds; }
};

struct Layout {
  Estimate alone;  // one sequence
  std::optional<FullLoad> exact, sfi;
};

struct Layouts {
  static constexpr int64_t kMostBatch = 4096;

  std::vector<Layout> all;        // by the size of a group
  std::optional<FullLoad> plain;  // of an engine with tensor parallelism alone
  // The sizes of a group that are best in `exact` mode, which is the default. Empty if none fit.
  std::optional<int> for_latency, for_throughput;

  // For the question's ranks and context, whatever its batch and its size of a group.
  static Layouts of(const SizingQuestion& question);
};

}  // namespace sfi
