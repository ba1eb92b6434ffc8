#include "coordinator/engine/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace sfi {
namespace {

using prometheus::Counter;
using prometheus::Histogram;
using prometheus::Registry;

auto& counters(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& gauges(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

Histogram& histogram(Registry& registry, const char* name, const char* help,
                     const Histogram::BucketBoundaries& buckets) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, buckets);
}

double as_value(int64_t count) { return static_cast<double>(count); }

}  // namespace

struct Metrics::Families {
  using Counters = prometheus::Family<Counter>;

  Registry registry;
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
  Counters& read_bytes = counters(registry, "sfi_tier_read_bytes_total",
                                  "KV that all ranks read from their cold tiers");
  Counter& host_bytes = read_bytes.Add({{"tier", "host"}});
  Counter& disk_bytes = read_bytes.Add({{"tier", "disk"}});
  Counter& recomputed =
      counters(registry, "sfi_recoveries_total", "Sequences that recomputed lost pages").Add({});
  Counters& endings = counters(registry, "sfi_sequences_ended_total", "By how they ended");
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {
  for (const char* ending : kEndingNames) families_->endings.Add({{"ending", ending}});
}

Metrics::~Metrics() = default;

void Metrics::count_token(const GeneratedToken& token, bool is_first, double seconds) {
  (token.slow ? families_->slow_steps : families_->fast_steps).Increment();
  (is_first ? families_->first_token : families_->between_tokens).Observe(seconds);
}

void Metrics::count_draft() { families_->drafted.Increment(); }

void Metrics::count_prefill(int64_t num_tokens) {
  families_->prefilled.Increment(as_value(num_tokens));
}

void Metrics::count_cached(int64_t num_tokens) {
  families_->cached.Increment(as_value(num_tokens));
}

void Metrics::count_traffic(const Traffic& traffic) {
  families_->ring_bytes.Increment(as_value(traffic.ring_bytes));
  families_->gather_bytes.Increment(as_value(traffic.gather_bytes));
}

void Metrics::count_reads(const ColdReads& reads) {
  families_->host_bytes.Increment(as_value(reads.host_bytes));
  families_->disk_bytes.Increment(as_value(reads.disk_bytes));
}

void Metrics::count_recoveries(int64_t num_sequences) {
  families_->recomputed.Increment(as_value(num_sequences));
}

void Metrics::count_ending(Ending ending) {
  families_->endings.Add({{"ending", name_of(ending)}}).Increment();
}

std::string Metrics::as_text(const EngineStatus& status) const {
  Registry now;
  auto& sequences = gauges(now, "sfi_sequences", "In the queue, or admitted");
  sequences.Add({{"state", "waiting"}}).Set(as_value(status.num_waiting));
  sequences.Add({{"state", "running"}}).Set(as_value(status.num_running));
  counters(now, "sfi_evictions_total", "Sequences that gave up their pages, to be recomputed")
      .Add({})
      .Increment(as_value(status.num_evictions));
  gauges(now, "sfi_idle_pages", "Pages kept for later prompts")
      .Add({})
      .Set(as_value(status.num_idle_pages));
  auto& pages = gauges(now, "sfi_pages", "Pages of 256 tokens in use");
  auto& capacity = gauges(now, "sfi_page_capacity", "Pages that fit");
  for (size_t rank = 0; rank < status.ranks.size(); ++rank) {
    for (const Tier& tier : kTiers) {
      const prometheus::Labels labels{{"rank", std::to_string(rank)}, {"tier", tier.name}};
      pages.Add(labels).Set(as_value(status.ranks[rank].num_pages.*tier.count));
      capacity.Add(labels).Set(as_value(status.ranks[rank].capacity.*tier.count));
    }
  }
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(families_->registry.Collect()) + serializer.Serialize(now.Collect());
}

}  // namespace sfi
