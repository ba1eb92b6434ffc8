#include "coordinator/batches/batch_table.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "common/utf8.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// Once a batch has ended, its `fields` hold the counts.
constexpr std::string_view kSelectBatches = R"(
  SELECT id, fields, status, num_lines,
    (SELECT count(*) FROM jobs WHERE parent = batches.id AND status = 'completed'),
    (SELECT count(*) FROM jobs WHERE parent = batches.id AND status = 'failed') + num_refused
  FROM batches)";

Json batch_of(const Database::Row& row) {
  Json batch = parse_json(row.bytes(1), "the stored batch");
  batch.update({{"id", row.text(0)}, {"object", "batch"}, {"status", row.text(2)}});
  batch.emplace(
      "request_counts",
      Json{{"total", row.integer(3)}, {"completed", row.integer(4)}, {"failed", row.integer(5)}});
  return batch;
}

HttpResponse response_of_job(JobStore& store, const OpenBatch& batch, const std::string& id) {
  if (store.has(id, batch.tenant, batch.id)) {
    const JobSummary job = store.find(id);
    if (job.status == JobStatus::completed) return {.body = store.result(id)};
    if (job.status == JobStatus::failed) return error_response(500, job.error, "", "job_failed");
  }
  return error_response(409, "the batch was cancelled before this request ended", "",
                        "batch_cancelled");
}

}  // namespace

std::string create_batch(JobStore& store, const Tenant& tenant, const Json& fields,
                         std::span<const BatchLine> lines) {
  int64_t bytes = 0;
  for (const BatchLine& line : lines) bytes += std::ssize(line.text) + std::ssize(line.custom_id);
  store.check_room(bytes);
  std::string id = new_id("batch_");
  Database& database = store.database();
  database.transaction([&] {
    database.run(
        "INSERT INTO batches (id, tenant, model, fields, num_lines) VALUES (?, ?, ?, ?, ?)",
        {id, blob_of(tenant), store.model(), dump_json(fields), std::ssize(lines)});
    for (int64_t number = 0; const BatchLine& line : lines) {
      database.run("INSERT INTO batch_lines VALUES (?, ?, ?, ?, '')",
                   {id, number++, line.custom_id, line.text});
    }
  });
  return id;
}

Json describe_batch(Database& database, const std::string& id, const Tenant& tenant) {
  Json batch;
  database.run(fmt::format("{} WHERE id = ? AND tenant = ?", kSelectBatches).c_str(),
               {id, blob_of(tenant)}, [&](const Database::Row& row) { batch = batch_of(row); });
  if (!batch.is_null()) return batch;
  throw InputError(
      fmt::format("there is no batch '{}': it may have outlived --job-retention", excerpt(id)), "",
      "batch_not_found");
}

std::vector<Json> list_batches(Database& database, const PageQuery& query) {
  if (query.after) describe_batch(database, *query.after, query.tenant);
  const std::string sql = fmt::format(
      R"({} WHERE tenant = ? AND coalesce(number < (SELECT number FROM batches WHERE id = ?), 1)
         ORDER BY number DESC LIMIT ?)",
      kSelectBatches);
  std::vector<Json> batches;
  database.run(sql.c_str(), {blob_of(query.tenant), query.after.value_or(""), query.limit},
               [&](const Database::Row& row) { batches.push_back(batch_of(row)); });
  return batches;
}

void ask_to_cancel_batch(Database& database, const std::string& id) {
  database.run(
      R"(UPDATE batches SET status = 'cancelling', fields = json_set(fields, '$.cancelling_at', ?)
                  WHERE id = ? AND status = 'in_progress')",
      {std::time(nullptr), id});
}

std::vector<OpenBatch> open_batches(JobStore& store) {
  std::vector<OpenBatch> batches;
  store.database().run(
      R"(SELECT id, json_extract(fields, '$.endpoint'), tenant, status = 'cancelling', num_lines, next_line
         FROM batches WHERE ended_at IS NULL AND (model = ? OR status = 'cancelling') ORDER BY number)",
      {store.model()}, [&](const Database::Row& row) {
        batches.push_back({row.text(0), row.text(1), digest_of(row.bytes(2)), row.integer(3) != 0,
                           row.integer(4), row.integer(5)});
      });
  return batches;
}

std::string job_of_line(const OpenBatch& batch, int64_t line) {
  return fmt::format("{}-{}", batch.id, line);
}

std::vector<std::string> unfinished_jobs(Database& database, const OpenBatch& batch) {
  std::vector<std::string> ids;
  database.run("SELECT id FROM jobs WHERE parent = ? AND status IN ('queued', 'running')",
               {batch.id}, [&](const Database::Row& row) { ids.push_back(row.text(0)); });
  return ids;
}

std::string next_request(Database& database, const OpenBatch& batch) {
  return database.text("SELECT request FROM batch_lines WHERE batch = ? AND number = ?",
                       {batch.id, batch.next_line});
}

void pass_line(Database& database, const OpenBatch& batch, const std::string& refusal) {
  database.run("UPDATE batch_lines SET request = '', refusal = ? WHERE batch = ? AND number = ?",
               {refusal, batch.id, batch.next_line});
  database.run(
      "UPDATE batches SET next_line = next_line + 1, num_refused = num_refused + ? WHERE id = ?",
      {int64_t{!refusal.empty()}, batch.id});
}

// The jobs' rows stay until they expire, and with them their pages, for a later batch to use.
void end_batch(JobStore& store, const OpenBatch& batch) {
  Database& database = store.database();
  const char* status = batch.is_cancelling ? "cancelled" : "completed";
  const int64_t now = std::time(nullptr);
  Json fields = {{fmt::format("{}_at", status), now}};
  int64_t num_completed = 0;
  const auto write_line = [&](const Database::Row& row) {
    std::string line = row.text(2);
    bool is_answer = false;
    if (line.empty()) {
      const HttpResponse response =
          response_of_job(store, batch, job_of_line(batch, row.integer(0)));
      is_answer = response.status == 200;
      line = batch_result(row.text(1), response);
    }
    num_completed += int{is_answer};
    const char* kind = is_answer ? "output" : "error";
    Json& file = fields[fmt::format("{}_file_id", kind)];
    if (file.is_null()) {
      file = create_file(database, batch.tenant, fmt::format("{}_{}.jsonl", batch.id, kind),
                         "batch_output");
    }
    append_to_file(database, file, line);
  };
  database.transaction([&] {
    database.run(
        "SELECT number, custom_id, refusal FROM batch_lines WHERE batch = ? ORDER BY number",
        {batch.id}, write_line);
    fields["request_counts"] = {{"total", batch.num_lines},
                                {"completed", num_completed},
                                {"failed", batch.num_lines - num_completed}};
    database.run("DELETE FROM batch_lines WHERE batch = ?", {batch.id});
    database.run("DELETE FROM outputs WHERE id IN (SELECT id FROM jobs WHERE parent = ?)",
                 {batch.id});
    database.run(
        "UPDATE batches SET status = ?, ended_at = ?, fields = json_patch(fields, ?) WHERE id = ?",
        {status, now, dump_json(fields), batch.id});
  });
}

}  // namespace sfi
