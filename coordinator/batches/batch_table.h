// Batches in the job store. Each function needs the store to itself, and may throw InputError.
#pragma once

#include "coordinator/batches/batch_lines.h"
#include "coordinator/batches/file_table.h"

namespace sfi {

struct OpenBatch {
  std::string id, endpoint;
  Tenant tenant{};
  bool is_cancelling = false;
  int64_t num_lines = 0;
  int64_t next_line = 0;  // those before it have a job, or have been refused
};

// `fields` are those that the batch repeats of its request. Returns its id.
std::string create_batch(JobStore& store, const Tenant& tenant, const Json& fields,
                         std::span<const BatchLine> lines);
// Throws the same error for another tenant's batch as for one that does not exist.
Json describe_batch(Database& database, const std::string& id, const Tenant& tenant);
std::vector<Json> list_batches(Database& database, const PageQuery& query);
// Does nothing to a batch that has ended.
void ask_to_cancel_batch(Database& database, const std::string& id);

// Those of the store's model that have not ended, and any that are being cancelled.
std::vector<OpenBatch> open_batches(JobStore& store);
std::string job_of_line(const OpenBatch& batch, int64_t line);
std::vector<std::string> unfinished_jobs(Database& database, const OpenBatch& batch);
std::string next_request(Database& database, const OpenBatch& batch);
// Moves past the next line, within a transaction. `refusal` is its result, or empty if it has a
// job.
void pass_line(Database& database, const OpenBatch& batch, const std::string& refusal);
// Moves the results into files. The batch's jobs must all have ended.
void end_batch(JobStore& store, const OpenBatch& batch);

}  // namespace sfi
