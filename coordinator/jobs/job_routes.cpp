#include "coordinator/jobs/job_routes.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "common/sha256.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/metadata.h"
#include "coordinator/api/routes/generation.h"
#include "coordinator/http/api_error.h"
#include "coordinator/jobs/follow_ups.h"
#include "coordinator/jobs/paging.h"

namespace sfi {
namespace {

constexpr size_t kMaxKeyBytes = 255;
constexpr int64_t kMaxListed = 1000;

void acknowledge(const std::string& id, Jobs& jobs, HttpReply& reply) {
  HttpResponse response = json_text_response(jobs.describe(id), 202);
  response.headers["Location"] = "/v1/jobs/" + id;
  reply.send(std::move(response));
}

std::string read_labels(const JsonField& line) {
  Json labels = Json::object();
  if (const auto id = line.find("custom_id")) {
    if (count_chars(id->string()) > kMostMetadataChars)
      id->reject(fmt::format("is longer than the limit of {} characters", kMostMetadataChars));
    labels["custom_id"] = id->raw();
  }
  if (const auto metadata = line.find("metadata")) {
    check_metadata(*metadata);
    labels["metadata"] = metadata->raw();
  }
  return labels.empty() ? "" : dump_json(labels);
}

void submit(const Call& call, Json parsed, const Serving& serving, Jobs& jobs) {
  Idempotency idempotency{call.request.header("idempotency-key")};
  if (idempotency.key.size() > kMaxKeyBytes)
    refuse("the Idempotency-Key is longer than the limit of {} bytes", kMaxKeyBytes);
  if (!idempotency.key.empty()) idempotency.digest = sha256_hex(call.request.body);
  if (const std::optional<std::string> id = jobs.find_repeated(call.tenant(), idempotency)) {
    acknowledge(*id, jobs, *call.reply);
    return;
  }
  const JsonField line(parsed, "");
  // The commands and the status page read a job's result by its choices.
  if (const JsonField url = line.at("url");
      url.string() != chat_dialect().facts.path && url.string() != completions_dialect().facts.path)
    url.reject_as_not("/v1/chat/completions or /v1/completions");
  JobOrigin origin{.id = new_id("job-"), .labels = read_labels(line)};
  const std::optional<std::string> joined =
      add_earlier_turns(parsed, call.request.body, call.tenant(), jobs);
  const std::string& text = joined ? *joined : call.request.body;
  Request request = read_batch_line(line, text, serving.model);
  if (line.boolean_or("keep_conversation", joined.has_value()))
    keep_conversation(line, text, jobs, origin);
  prepare_request(call, serving.grammars, std::move(request),
                  [&jobs, idempotency, origin, reply = call.reply](const Request& ready) {
                    acknowledge(jobs.add(ready, idempotency, origin), jobs, *reply);
                  });
}

void list(const Call& call, Jobs& jobs) {
  JobQuery query{.tenant = call.tenant(), .after = call.request.parameter("after")};
  if (const auto status = call.request.parameter("status"))
    query.status = parse_job_status(*status);
  const int64_t limit = read_page_limit(call.request, query.limit, kMaxListed);
  query.limit = limit + 1;
  std::vector<Json> found;
  for (const JobSummary& job : jobs.list(query)) found.push_back(Json::parse(job.to_text()));
  call.reply->send(page_response(std::move(found), limit));
}

}  // namespace

std::vector<ApiRoute> job_routes(const Serving& serving, Jobs& jobs) {
  const auto of_own_job = [&jobs](const std::function<void(const Call&)>& answer) {
    return [&jobs, answer](const Call& call) {
      jobs.check_owner(call.id, call.tenant());
      answer(call);
    };
  };
  const auto describe = [&jobs](const Call& call) {
    call.reply->send(json_text_response(jobs.describe(call.id)));
  };
  const auto erase = [&jobs](const Call& call) {
    jobs.erase(call.id);
    call.reply->send(json_response({{"id", call.id}, {"object", "job"}, {"deleted", true}}));
  };
  const auto follow = [&jobs](const Call& call) {
    jobs.follow(call.id, call.reply, call.request.header("last-event-id"));
  };
  const auto cancel = [&jobs, describe](const Call& call) {
    jobs.cancel(call.id);
    describe(call);
  };
  const auto add = [serving, &jobs](const Call& call, Json line) {
    submit(call, std::move(line), serving, jobs);
  };
  return {
      {"POST", "/v1/jobs", serving.bodies.handler(add, "body")},
      {"GET", "/v1/jobs", [&](const Call& call) { list(call, jobs); }},
      {"GET", "/v1/jobs/{id}", of_own_job(describe)},
      {"DELETE", "/v1/jobs/{id}", of_own_job(erase)},
      {"GET", "/v1/jobs/{id}/events", of_own_job(follow)},
      {"POST", "/v1/jobs/{id}/cancel", of_own_job(cancel)},
  };
}

}  // namespace sfi
