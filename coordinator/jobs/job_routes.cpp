#include "coordinator/jobs/job_routes.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "common/sha256.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

constexpr size_t kMaxKeyBytes = 255;
constexpr int64_t kMaxListed = 1000;

void submit(const Call& call, Jobs& jobs, const ServedModel& model) {
  Idempotency idempotency{call.request.header("idempotency-key")};
  if (idempotency.key.size() > kMaxKeyBytes)
    refuse("the Idempotency-Key is longer than the limit of {} bytes", kMaxKeyBytes);
  if (!idempotency.key.empty()) idempotency.digest = sha256_hex(call.request.body);
  const Tenant tenant = call.tenant();
  std::optional<std::string> id = jobs.find_repeated(tenant, idempotency);
  if (!id) {
    Request request =
        read_batch_line({parse_body(call, model.limits.json), ""}, call.request.body, model);
    request.party.tenant = tenant;
    id = jobs.add(request, idempotency);
  }
  HttpResponse response = json_text_response(jobs.describe(*id), 202);
  response.headers["Location"] = "/v1/jobs/" + *id;
  call.reply->send(std::move(response));
}

JobQuery read_query(const HttpRequest& request) {
  JobQuery query{.after = request.parameter("after")};
  if (const auto status = request.parameter("status")) query.status = parse_job_status(*status);
  if (const auto limit = request.parameter("limit")) {
    const char* end = limit->data() + limit->size();
    query.limit = 0;
    if (std::from_chars(limit->data(), end, query.limit).ptr != end || query.limit < 1 ||
        query.limit > kMaxListed) {
      throw InputError(fmt::format("'limit' must be an integer from 1 to {}", kMaxListed), "limit");
    }
  }
  return query;
}

void list(const Call& call, Jobs& jobs) {
  JobQuery query = read_query(call.request);
  query.tenant = call.tenant();
  const int64_t limit = query.limit++;
  std::vector<JobSummary> found = jobs.list(query);
  Json page = {
      {"object", "list"}, {"data", Json::array()}, {"has_more", std::ssize(found) > limit}};
  found.resize(std::min(std::ssize(found), limit));
  for (const JobSummary& job : found) page["data"].push_back(Json::parse(job.to_text()));
  page["first_id"] = found.empty() ? Json() : Json(found.front().id);
  page["last_id"] = found.empty() ? Json() : Json(found.back().id);
  call.reply->send(json_response(page));
}

}  // namespace

std::vector<ApiRoute> job_routes(Jobs& jobs, const ServedModel& model) {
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
  return {
      {"POST", "/v1/jobs", [&](const Call& call) { submit(call, jobs, model); }},
      {"GET", "/v1/jobs", [&](const Call& call) { list(call, jobs); }},
      {"GET", "/v1/jobs/{id}", of_own_job(describe)},
      {"DELETE", "/v1/jobs/{id}", of_own_job(erase)},
      {"GET", "/v1/jobs/{id}/events", of_own_job(follow)},
      {"POST", "/v1/jobs/{id}/cancel", of_own_job(cancel)},
  };
}

}  // namespace sfi
