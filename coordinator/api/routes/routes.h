// The routes that need no job store. The arguments must outlive the routes.
#pragma once

#include "coordinator/api/api.h"
#include "coordinator/api/request.h"
#include "coordinator/api/serving.h"

namespace sfi {

inline RequestBody body_of(const Call& call, const Json& parsed) {
  return {{parsed, ""}, [&call] { return jinja::Value::from_json(call.request.body); }};
}

struct RankInfo {
  std::string host;
  std::string device;
};

// Models, the cache, and the dialects that store nothing.
std::vector<ApiRoute> model_routes(const Serving& serving);

// From text to tokens and back, and from a file to text.
std::vector<ApiRoute> text_routes(const Serving& serving);

// Health, metrics, the cluster and the schema.
std::vector<ApiRoute> status_routes(const Engine& engine, const std::vector<RankInfo>& ranks);

// Serves coordinator/status_page/. These static files need no API key; the page asks for one.
std::vector<ApiRoute> status_page_routes();

}  // namespace sfi
