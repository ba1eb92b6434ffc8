#include "coordinator/batches/batch_routes.h"

#include <nlohmann/json.hpp>

#include "common/text_file.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/metadata.h"
#include "coordinator/batches/batch_table.h"
#include "coordinator/http/api_error.h"
#include "coordinator/http/multipart.h"
#include "coordinator/jobs/paging.h"

namespace sfi {
namespace {

PageQuery page_query(const Call& call, int64_t limit) {
  return {call.tenant(), call.request.parameter("after"), limit + 1,
          call.request.parameter("order") == "asc"};
}

HttpResponse upload_file(const Call& call, Jobs& jobs) {
  const std::map<std::string, FormPart> form = read_form(call.request);
  const std::string purpose(form.contains("purpose") ? form.at("purpose").bytes : "");
  if (purpose != "batch" && purpose != "user_data" && purpose != "assistants")
    throw InputError("'purpose' must be batch, or user_data or assistants for a document",
                     "purpose");
  if (!form.contains("file")) throw InputError("'file' is missing: add it to the form", "file");
  if (form.contains("expires_after[seconds]")) {
    throw InputError("'expires_after' is not supported: leave it out, and delete the file instead",
                     "expires_after");
  }
  const FormPart& file = form.at("file");
  return jobs.with_store([&](JobStore& store) {
    store.check_room(std::ssize(file.bytes));
    Database& database = store.database();
    std::string id;
    database.transaction([&] {
      id = create_file(database, call.tenant(), file.filename, purpose.c_str());
      append_to_file(database, id, file.bytes);
    });
    return json_response(describe_file(database, id, call.tenant()));
  });
}

HttpResponse page_of_files(const Call& call, JobStore& store) {
  constexpr int64_t kMostFiles = 10'000;
  const int64_t limit = read_page_limit(call.request, kMostFiles, kMostFiles);
  return page_response(
      list_files(store.database(), page_query(call, limit), call.request.parameter("purpose")),
      limit);
}

HttpResponse show_file(const Call& call, JobStore& store) {
  return json_response(describe_file(store.database(), call.id, call.tenant()));
}

HttpResponse download_file(const Call& call, JobStore& store) {
  show_file(call, store);
  return {200,
          {{"Content-Type", "application/octet-stream"}, {"X-Content-Type-Options", "nosniff"}},
          file_content(store.database(), call.id)};
}

HttpResponse delete_file(const Call& call, JobStore& store) {
  show_file(call, store);
  store.database().run("DELETE FROM files WHERE id = ?", {call.id});
  return json_response({{"id", call.id}, {"object", "file"}, {"deleted", true}});
}

// The file is split while others use the store.
HttpResponse start_batch(const Call& call, Jobs& jobs, const ServedModel& model) {
  constexpr size_t kMostLines = 50'000;  // as in OpenAI's API
  const Json parsed = parse_body(call, model.limits.json);
  const JsonField body(parsed, "");
  const JsonField file = body.at("input_file_id");
  if (const auto expiry = body.find("output_expires_after"))
    expiry->reject("is not supported: leave it out, and delete the files instead");
  const int64_t now = std::time(nullptr);
  Json fields = {{"endpoint", read_dialect(body.at("endpoint")).facts.path},
                 {"input_file_id", file.string()},
                 {"completion_window", "24h"},
                 {"model", model.name},
                 {"created_at", now},
                 {"in_progress_at", now}};
  if (const auto metadata = body.find("metadata")) {
    check_metadata(*metadata);
    fields["metadata"] = metadata->raw();
  }
  const Tenant tenant = call.tenant();
  const std::string text =
      decode_text(find_upload(jobs, file.string(), tenant).bytes, file.string()).text;
  const std::vector<BatchLine> lines =
      split_batch(text, file.string(), model.limits.json, kMostLines);
  return jobs.with_store([&](JobStore& store) {
    return json_response(
        describe_batch(store.database(), create_batch(store, tenant, fields, lines), tenant));
  });
}

HttpResponse page_of_batches(const Call& call, JobStore& store) {
  const int64_t limit = read_page_limit(call.request, 20, 100);
  return page_response(list_batches(store.database(), page_query(call, limit)), limit);
}

HttpResponse show_batch(const Call& call, JobStore& store) {
  return json_response(describe_batch(store.database(), call.id, call.tenant()));
}

HttpResponse cancel_batch(const Call& call, JobStore& store) {
  show_batch(call, store);
  ask_to_cancel_batch(store.database(), call.id);
  return show_batch(call, store);
}

}  // namespace

NamedFile find_upload(Jobs& jobs, const std::string& id, const Tenant& tenant) {
  return jobs.with_store([&](JobStore& store) {
    return NamedFile{describe_file(store.database(), id, tenant).at("filename"),
                     file_content(store.database(), id)};
  });
}

std::vector<ApiRoute> batch_routes(Jobs& jobs, const ServedModel& model) {
  const auto in_store = [&jobs](HttpResponse (*answer)(const Call&, JobStore&)) {
    return [&jobs, answer](const Call& call) {
      call.reply->send(jobs.with_store([&](JobStore& store) { return answer(call, store); }));
    };
  };
  return {
      {"POST", "/v1/files", [&](const Call& call) { call.reply->send(upload_file(call, jobs)); }},
      {"GET", "/v1/files", in_store(page_of_files)},
      {"GET", "/v1/files/{id}", in_store(show_file)},
      {"DELETE", "/v1/files/{id}", in_store(delete_file)},
      {"GET", "/v1/files/{id}/content", in_store(download_file)},
      {"POST", "/v1/batches",
       [&](const Call& call) { call.reply->send(start_batch(call, jobs, model)); }},
      {"GET", "/v1/batches", in_store(page_of_batches)},
      {"GET", "/v1/batches/{id}", in_store(show_batch)},
      {"POST", "/v1/batches/{id}/cancel", in_store(cancel_batch)},
  };
}

}  // namespace sfi
