#pragma once

#include <map>

#include "coordinator/jobs/job.h"
#include "coordinator/jobs/sqlite.h"
#include "coordinator/jobs/state_folder.h"
#include "coordinator/jobs/stored_request.h"

namespace sfi {

inline constexpr int64_t kMaxCrashes = 5;

// Makes a repeated submission return the first one's job.
struct Idempotency {
  std::string key;     // empty if there is none
  std::string digest;  // of the request's body
};

// What is stored with a job, beside its request.
struct JobOrigin {
  std::string id;      // for the job
  std::string parent;  // a batch's id, or "response", which hides it from /v1/jobs
  int64_t bytes = 0;   // that `write` adds
  std::function<void(Database&)> write;  // runs in the transaction that adds the job
  std::string labels;                    // as in JobSummary
};

// More events of a job that is running. Those from byte 0 replace an earlier run's.
struct NewEvents {
  std::string id;
  size_t first_byte = 0;
  JobEvents events;
};

inline std::span<const std::byte> blob_of(const Digest& digest) {
  return std::as_bytes(std::span(digest));
}
Digest digest_of(std::string_view bytes);

struct JobQuery {
  Tenant tenant{};
  std::optional<std::string> after;  // a job's id
  std::optional<JobStatus> status;
  int64_t limit = 20;
};

struct UnfinishedJob {
  std::string id;
  bool is_suspect;  // it was running at a crash, and has made no new progress since
  Tenant tenant;
};

// The SQLite store of jobs. A call either makes its change durable before it returns, or throws
// InputError and changes nothing. One thread at a time may use the store.
class JobStore {
 public:
  // Upgrades a store of an earlier format, and refuses a later one. Only jobs of the model with
  // that fingerprint are run.
  JobStore(const StateFolder& folder, const ModelFingerprint& fingerprint, int64_t max_bytes);

  // Maps API keys to tenants, and remembers the mapping. A new key gets the default tenant if it is
  // the only key, so that a rotated key keeps its jobs, or if no stored key has that tenant.
  std::map<std::string, Tenant> assign_tenants(const std::vector<std::string>& keys);

  // Requeues the jobs that were running at a crash, and fails any that keeps causing crashes.
  void recover();

  void add(const JobSummary& job, const StoredRequest& request, const Idempotency& idempotency,
           const JobOrigin& origin = {});
  // Adds a job that ran without the store.
  void add_ended(const JobSummary& job, std::string_view result, const JobOrigin& origin);
  // Returns the id of the job that used this key. Throws InputError if that job had another body.
  std::optional<std::string> find_repeated(const Tenant& tenant, const Idempotency& idempotency);

  bool has(const std::string& id, const Tenant& tenant, const std::string& parent);
  // Throws InputError if the job does not exist. If a tenant is given, the job must be its own, and
  // have no parent.
  JobSummary find(const std::string& id, const std::optional<Tenant>& tenant = std::nullopt);
  // Newest first.
  std::vector<JobSummary> list(const JobQuery& query);
  StoredRequest request(const std::string& id);
  std::string result(const std::string& id);
  JobEvents events(const std::string& id);
  // Lists suspects first, then each tenant's oldest job, each tenant's second oldest, and so on.
  std::vector<UnfinishedJob> unfinished(int64_t limit);
  int64_t count_of_other_models();

  // Writes the status and progress of unfinished jobs. A job that has got further than at any crash
  // is no longer a suspect.
  void update(std::span<const JobSummary> jobs);
  void add_events(std::span<const NewEvents> additions);
  // `result` is JSON if the job completed, and otherwise empty. A job that ends with neither that
  // nor `events` keeps those that were added.
  void finish(const JobSummary& job, std::string_view result, const JobEvents& events,
              std::span<const Digest> answer_pages = {});
  // Both overwrite the deleted data on disk, and add the pages that no job uses any more to
  // `unused_pages`. The second also erases old files and batches, spares the jobs of a batch that
  // has not ended, and returns whether it erased any job.
  void erase(const std::string& id);
  bool erase_ended_before(int64_t time);
  // The sorted names of deleted jobs' pages. They stay listed across restarts, until forgotten.
  std::vector<Digest> unused_pages();
  void forget_unused(std::span<const Digest> names);

  // For the tables of files, batches and responses.
  Database& database() { return database_; }
  const std::string& model() const { return fingerprint_; }
  // Throws InputError if the store's limit or its disk has no room for this much more.
  void check_room(int64_t bytes);
  bool is_under_half_with(int64_t bytes) { return used_bytes() + bytes <= max_bytes_ / 2; }

 private:
  void upgrade_from_format_1();
  void add_pages(const std::string& id, std::span<const Digest> names);
  void add_row(const JobSummary& job, const Idempotency& idempotency, const JobOrigin& origin);
  void write_summary(const JobSummary& job);
  int64_t used_bytes();

  std::filesystem::path folder_;
  std::string fingerprint_;
  int64_t max_bytes_;
  Database database_;
};

}  // namespace sfi
