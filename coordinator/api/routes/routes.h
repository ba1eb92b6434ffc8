// The routes that need no job store. What they refer to outlives them.
#pragma once

#include "coordinator/api/api.h"
#include "coordinator/api/request.h"
#include "coordinator/api/served_model.h"
#include "coordinator/engine/engine.h"

namespace sfi {

inline RequestBody body_of(const Call& call, const Json& parsed) {
  return {{parsed, ""}, [&call] { return jinja::Value::from_json(call.request.body); }};
}

struct RankInfo {
  std::string host;
  std::string device;
};

// Completions, chat, models and the cache.
std::vector<ApiRoute> model_routes(Engine& engine, const ServedModel& model);

// From text to tokens and back, and from a file to text.
std::vector<ApiRoute> text_routes(const Engine& engine, const ServedModel& model);

// Health, metrics, the cluster and the schema.
std::vector<ApiRoute> status_routes(const Engine& engine, const std::vector<RankInfo>& ranks);

// The files of coordinator/status_page/. They hold nothing of the server, and ask for the key.
std::vector<ApiRoute> status_page_routes();

}  // namespace sfi
