#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>
#include <vector>

#include "coordinator/engine/listener.h"

namespace sfi {

struct RankStatus {
  ByTier num_pages, capacity;
  int64_t num_decoding = 0;  // sequences
};

// A snapshot of the engine after its latest round.
struct EngineStatus {
  int64_t num_waiting = 0;  // sequences
  int64_t num_running = 0;
  int64_t num_evictions = 0;
  int64_t num_idle_pages = 0;  // on all ranks
  std::vector<RankStatus> ranks;
};

// The engine's Prometheus metrics. They are thread-safe.
struct Metrics {
  using Counter = prometheus::Counter;
  using Counters = prometheus::Family<Counter>;
  using Histogram = prometheus::Histogram;

  Metrics();
  std::string as_text(const EngineStatus& status) const;

  static void add(Counter& counter, int64_t count) {
    counter.Increment(static_cast<double>(count));
  }
  static Counters& counters(prometheus::Registry& into, const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(into);
  }
  static Histogram& histogram(prometheus::Registry& into, const char* name, const char* help,
                              const Histogram::BucketBoundaries& buckets) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(into).Add({}, buckets);
  }

  prometheus::Registry registry;
  Histogram& first_token =
      histogram(registry, "sfi_time_to_first_token_seconds", "From submission, the queue included",
                {0.01, 0.03, 0.1, 0.3, 1, 2, 5, 10, 30, 100, 300, 1000, 3000, 10000});
  Histogram& between_tokens =
      histogram(registry, "sfi_time_between_tokens_seconds", "Within one sequence",
                {0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 20});
  Counters& steps = counters(registry, "sfi_steps_total", "Generated tokens, by the kind of step");
  Counter& slow_steps = steps.Add({{"kind", "slow"}});
  Counter& fast_steps = steps.Add({{"kind", "fast"}});
  Counter& drafted =
      counters(registry, "sfi_drafted_tokens_total", "In exact mode, accepted or not").Add({});
  Counter& prefilled = counters(registry, "sfi_prefilled_tokens_total", "Rows of prefill").Add({});
  Counter& cached =
      counters(registry, "sfi_cached_tokens_total", "Prompt tokens that needed no prefill").Add({});
  Counters& bytes =
      counters(registry, "sfi_link_bytes_total", "Sent by all ranks, prefill included");
  Counter& ring_bytes = bytes.Add({{"link", "ring"}});
  Counter& gather_bytes = bytes.Add({{"link", "gather"}});
  Counter& group_bytes = bytes.Add({{"link", "group"}});
  Counters& read_bytes = counters(registry, "sfi_tier_read_bytes_total",
                                  "KV that all ranks read from their cold tiers");
  Counter& host_bytes = read_bytes.Add({{"tier", "host"}});
  Counter& disk_bytes = read_bytes.Add({{"tier", "disk"}});
  Counter& recomputed =
      counters(registry, "sfi_recoveries_total", "Sequences that recomputed lost pages").Add({});
  Counters& endings = counters(registry, "sfi_sequences_ended_total", "By how they ended");
};

}  // namespace sfi
