#include <ctime>
#include <nlohmann/json.hpp>
#include <set>

#include "coordinator/api/answers/http_answer.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/routes/generation.h"
#include "coordinator/api/routes/routes.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// Unknown parameters are refused, so that a misspelt `cache_salt` cannot erase all of a tenant's
// pages. Clients disagree on whether '+' in a query is a space, so both readings are returned.
std::set<std::optional<Digest>> salts_named_by(const Call& call, const JsonLimits& limits) {
  std::set<std::optional<Digest>> salts;
  for (const Plus plus : {Plus::is_space, Plus::is_itself}) {
    if (const auto salt = call.request.parameter("cache_salt", plus))
      salts.insert(PageNames::salt_of(*salt));
  }
  bool names_more = salts.empty() && !call.request.query.empty();
  if (!call.request.body.empty()) {
    const Json parsed = parse_body(call, limits);
    const JsonField body(parsed, "");
    if (const auto given = body.find("cache_salt")) salts = {PageNames::salt_of(given->string())};
    names_more |= salts.empty() && !body.keys().empty();
  }
  if (names_more)
    refuse("this route takes only 'cache_salt', or nothing to erase all of your pages");
  if (salts.empty()) salts.insert(std::nullopt);
  return salts;
}

}  // namespace

std::vector<ApiRoute> model_routes(const Serving& serving) {
  Engine& engine = serving.engine;
  const ServedModel& model = serving.model;
  std::vector<ApiRoute> routes;
  for (const Dialect* dialect : all_dialects()) {
    if (dialect == &responses_dialect()) continue;
    const auto generate = [&, &grammars = serving.grammars, dialect](const Call& call,
                                                                     Json parsed) {
      Request request = read_request(*dialect, body_of(call, parsed), model);
      parsed = nullptr;
      prepare_request(call, grammars, std::move(request),
                      [&engine, &model, reply = call.reply](Request ready) {
                        answer_over_http(engine, model.tokenizer(), std::move(ready), reply);
                      });
    };
    routes.push_back({"POST", dialect->facts.path, serving.bodies.handler(generate), Key::needed,
                      std::bind_front(&Dialect::error, dialect)});
  }
  const int64_t max_length = engine.max_length(model.options);
  const Json entry = {{"id", model.name},
                      {"object", "model"},
                      {"created", std::time(nullptr)},
                      {"owned_by", "sfi"},
                      {"max_model_len", max_length}};
  const std::vector<ApiRoute> others{
      {"GET", "/v1/models",
       [list = json_response({{"object", "list"}, {"data", Json::array({entry})}})](
           const Call& call) { call.reply->send(list); }},
      {"GET", "/v1/models/{id}",
       [&model, one = json_response(entry)](const Call& call) {
         read_model_field({Json{{"model", call.id}}, ""}, model);
         call.reply->send(one);
       }},
      {"DELETE", "/v1/cache",
       [&](const Call& call) {
         int64_t count = 0;
         for (const std::optional<Digest>& salt : salts_named_by(call, model.limits.json))
           count += engine.erase_idle_pages({call.tenant(), salt});
         call.reply->send(json_response({{"erased_pages", count}}));
       }},
  };
  routes.insert(routes.end(), others.begin(), others.end());
  return routes;
}

}  // namespace sfi
