#include "coordinator/engine/metrics.h"

#include <prometheus/gauge.h>
#include <prometheus/text_serializer.h>

namespace sfi {
namespace {

auto& gauges(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

double as_value(int64_t count) { return static_cast<double>(count); }

}  // namespace

Metrics::Metrics() {
  for (const char* ending : kEndingNames) endings.Add({{"ending", ending}});
}

std::string Metrics::as_text(const EngineStatus& status) const {
  prometheus::Registry now;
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
  return serializer.Serialize(registry.Collect()) + serializer.Serialize(now.Collect());
}

}  // namespace sfi
