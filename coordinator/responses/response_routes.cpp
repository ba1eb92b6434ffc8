#include "coordinator/responses/response_routes.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "coordinator/api/answers/http_answer.h"
#include "coordinator/api/dialects/blocks.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/routes/generation.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

std::string conversation_text(Json earlier, const JsonField& input) {
  if (input.is_string()) {
    earlier.push_back({{"role", "user"}, {"content", input.raw()}});
  } else {
    earlier.insert(earlier.end(), input.raw().begin(), input.raw().end());
  }
  return dump_json(earlier);
}

// Each reference could stand for a whole answer, so their sum is bounded.
void resolve_references(Json& body, const Tenant& tenant, StoredResponses& stored) {
  constexpr int64_t kMostBytes = 64 * kMiB, kMostReferences = 4096;
  const JsonField input = JsonField(body, "").at("input");
  int64_t bytes = 0, count = 0;
  for (size_t i = 0; input.is_array() && i < input.size(); ++i) {
    if (input.element(i).string_or("type", "") != "item_reference") continue;
    Json& item = body["input"][i] = stored.item(input.element(i).at("id"), tenant);
    bytes += std::ssize(dump_json(item));
    if (bytes <= kMostBytes && ++count <= kMostReferences) continue;
    input.reject(fmt::format("refers to more than the limit of {} items or {}: shorten it",
                             kMostReferences, format_bytes(kMostBytes)));
  }
}

void check_background(const JsonField& body) {
  if (body.boolean_or("stream", false))
    body.at("stream").reject("is not supported with 'background': leave one out");
  if (!body.boolean_or("store", true))
    body.at("store").reject("cannot be false with 'background': leave one out");
}

void respond(const Call& call, Json parsed, const Serving& serving, StoredResponses& stored) {
  resolve_references(parsed, call.tenant(), stored);
  RequestBody body = body_of(call, parsed);
  const bool is_job = body.fields.boolean_or("background", false);
  if (is_job) check_background(body.fields);
  Json earlier = Json::array();
  if (const auto previous = body.fields.find("previous_response_id")) {
    stored.check_owner(previous->string(), call.tenant());
    earlier = stored.conversation(previous->string());
    body.earlier_items.emplace(earlier, "", "previous_response_id");
  }
  Request request = read_request(responses_dialect(), body, serving.model);
  std::shared_ptr<const std::string> items;
  if (is_job ||
      (body.fields.boolean_or("store", true) && request.retention != CacheRetention::in_memory)) {
    items = std::make_shared<std::string>(
        conversation_text(std::move(earlier), body.fields.at("input")));
    if (!is_job && !stored.has_room(std::ssize(*items))) items.reset();
  }
  ReplyOptions& reply = request.reply;
  reply.is_stored = items != nullptr;
  reply.repeated =
      join_objects(reply.repeated, {{"store", reply.is_stored}, {"background", is_job}});
  reply.id = new_id(responses_dialect().facts.id_prefix);
  reply.created_at = std::time(nullptr);

  const auto start = [serving, &stored, items, is_job, http = call.reply](Request ready) {
    if (is_job) {
      stored.start_job(ready, *items);
      http->send(json_text_response(stored.describe(ready.reply.id)));
      return;
    }
    BeforeEnd keep;
    if (items) {
      keep = [&stored, items](const Answer& answer, std::function<void()> end) {
        stored.keep(answer.shared_from_this(), items, std::move(end));
      };
    }
    answer_over_http(serving.engine, serving.model.tokenizer(), std::move(ready), http, keep);
  };
  prepare_request(call, serving.grammars, std::move(request), start);
}

}  // namespace

std::vector<ApiRoute> response_routes(const Serving& serving, Jobs& jobs, StoredResponses& stored) {
  const auto describe = [&](const Call& call) {
    stored.check_owner(call.id, call.tenant());
    if (call.request.parameter("stream").value_or("false") != "false")
      throw InputError("'stream' is not supported for a stored response: leave it out", "stream");
    call.reply->send(json_text_response(stored.describe(call.id)));
  };
  const auto cancel = [&, describe](const Call& call) {
    stored.check_owner(call.id, call.tenant());
    jobs.cancel(call.id);
    describe(call);
  };
  const auto erase = [&](const Call& call) {
    stored.check_owner(call.id, call.tenant());
    jobs.erase(call.id);
    call.reply->send(json_response({{"id", call.id}, {"object", "response"}, {"deleted", true}}));
  };
  return {
      {"POST", "/v1/responses",
       serving.bodies.handler([serving, &stored](const Call& call, Json parsed) {
         respond(call, std::move(parsed), serving, stored);
       }),
       Key::needed, std::bind_front(&Dialect::error, &responses_dialect())},
      {"GET", "/v1/responses/{id}", describe},
      {"DELETE", "/v1/responses/{id}", erase},
      {"POST", "/v1/responses/{id}/cancel", cancel},
  };
}

}  // namespace sfi
