#include "coordinator/responses/stored_responses.h"

#include <nlohmann/json.hpp>

#include "common/log.h"
#include "common/utf8.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/dialects/responses_prompt.h"

namespace sfi {
namespace {

constexpr const char* kResponseParent = "response";

}  // namespace

void StoredResponses::start_job(const Request& request, const std::string& items) {
  const std::string unfinished = describe_unfinished_response(request);
  jobs_.add(request, {},
            {.id = request.reply.id,
             .parent = kResponseParent,
             .bytes = std::ssize(items) + std::ssize(unfinished),
             .write = [&](Database& database) {
               database.run("INSERT INTO responses VALUES (?, ?, ?)",
                            {request.reply.id, unfinished, items});
             }});
}

bool StoredResponses::has_room(int64_t bytes) try {
  return jobs_.with_store([&](JobStore& store) {
    store.check_room(bytes);
    return store.is_under_half_with(bytes);
  });
} catch (const InputError&) {
  return false;
}

void StoredResponses::keep(std::shared_ptr<const Answer> answer,
                           std::shared_ptr<const std::string> items, std::function<void()> then) {
  const Tenant tenant = answer->request().party.tenant;
  writes_.post(tenant, [this, answer = std::move(answer), items = std::move(items),
                        then = std::move(then)] {
    try {
      const JobSummary job{.id = answer->id(),
                           .url = responses_dialect().facts.path,
                           .status = JobStatus::completed,
                           .created_at = answer->created_at(),
                           .ended_at = std::time(nullptr),
                           .progress = answer->progress(),
                           .tenant = answer->request().party.tenant};
      const std::string result = answer->result();
      jobs_.with_store([&](JobStore& store) {
        store.add_ended(job, result, {.parent = kResponseParent, .write = [&](Database& database) {
                                        database.run("INSERT INTO responses VALUES (?, '', ?)",
                                                     {job.id, *items});
                                      }});
      });
    } catch (const std::exception& error) {
      log_warning("{} could not be stored: {}", answer->id(), error.what());
    }
    then();
  });
}

void StoredResponses::check_owner(const std::string& id, const Tenant& tenant) {
  if (jobs_.with_store([&](JobStore& store) { return store.has(id, tenant, kResponseParent); }))
    return;
  throw InputError(fmt::format("there is no response '{}': it may not have been stored, have been "
                               "deleted, or have outlived --job-retention",
                               excerpt(id)),
                   "", "response_not_found");
}

std::string StoredResponses::describe(const std::string& id) {
  return jobs_.with_store([&](JobStore& store) {
    const JobSummary job = store.find(id);
    if (job.status == JobStatus::completed) return store.result(id);
    Json response = parse_json(
        store.database().text("SELECT unfinished FROM responses WHERE id = ?", {id}), "the store");
    if (job.status != JobStatus::running) response["status"] = name_of(job.status);
    if (job.status == JobStatus::failed)
      response["error"] = {{"code", "server_error"}, {"message", job.error}};
    return dump_json(response);
  });
}

Json StoredResponses::conversation(const std::string& id) {
  const auto [items, result] = jobs_.with_store([&](JobStore& store) {
    return std::pair(store.database().text("SELECT items FROM responses WHERE id = ?", {id}),
                     store.result(id));
  });
  if (result.empty()) {
    throw InputError(fmt::format("'{}' has not finished, so nothing can follow it", id),
                     "previous_response_id");
  }
  Json all = Json::parse(items);
  Json response = Json::parse(result);
  std::ranges::move(response.at("output"), std::back_inserter(all));
  return all;
}

// An item's id is its kind, its response's random part and its index.
Json StoredResponses::item(const JsonField& id, const Tenant& tenant) {
  const std::string& text = id.string();
  const size_t first = text.find('_') + 1;
  const std::string response_id =
      responses_dialect().facts.id_prefix + text.substr(first, text.rfind('_') - first);
  check_owner(response_id, tenant);
  Json response = Json::parse(describe(response_id));
  for (Json& each : response.at("output")) {
    if (each.at("id") == text) return std::move(each);
  }
  id.reject("names no item of its response: send the item itself");
}

}  // namespace sfi
