#include <nlohmann/json.hpp>

#include "coordinator/api/routes/embedded.h"
#include "coordinator/api/routes/routes.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

Json describe_cluster(const Engine& engine, const std::vector<RankInfo>& ranks) {
  const EngineStatus status = engine.status();
  const EngineSettings& settings = engine.settings();
  Json entries = Json::array();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    Json tiers;
    for (const Tier& tier : kTiers) {
      tiers[tier.name] = {{"pages", status.ranks[rank].num_pages.*tier.count},
                          {"capacity", status.ranks[rank].capacity.*tier.count}};
    }
    entries.push_back({{"rank", rank},
                       {"group", engine.mesh().group_of(static_cast<int>(rank))},
                       {"host", ranks[rank].host},
                       {"device", ranks[rank].device},
                       {"decoding", status.ranks[rank].num_decoding},
                       {"tiers", tiers}});
  }
  return {{"ranks", entries},
          {"tensor_parallel", engine.mesh().split().group_size},
          {"page_tokens", kPageTokens},
          {"page_bytes", settings.page_bytes},
          {"idle_pages", status.num_idle_pages},
          {"sequences", {{"waiting", status.num_waiting}, {"running", status.num_running}}}};
}

}  // namespace

std::vector<ApiRoute> status_routes(const Engine& engine, const std::vector<RankInfo>& ranks) {
  return {
      {"GET", "/health",
       [&engine](const Call& call) {
         if (const std::optional<std::string> reason = engine.stop_reason())
           throw PeerError(*reason);
         call.reply->send(json_response({{"status", "ok"}}));
       },
       Key::not_needed},
      {"GET", "/metrics",
       [&engine](const Call& call) {
         call.reply->send({200,
                           {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}},
                           engine.metrics_text()});
       }},
      {"GET", "/v1/cluster",
       [&engine, &ranks](const Call& call) {
         call.reply->send(json_response(describe_cluster(engine, ranks)));
       }},
      {"GET", "/openapi.json",
       [](const Call& call) {
         call.reply->send(
             json_text_response(std::string(embedded_file("api/openapi.json").value())));
       }},
  };
}

}  // namespace sfi
