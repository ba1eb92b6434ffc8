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

struct JobQuery {
  Tenant tenant{};
  std::optional<std::string> after;  // a job's id
  std::optional<JobStatus> status;
  int64_t limit = 20;
};

struct UnfinishedJob {
  std::string id;
  bool is_suspect;  // it was running at a crash, and has got no further since
  Tenant tenant;
};

// Jobs on disk. Every change is there when its call returns, or else it throws InputError and has
// changed nothing. One thread at a time may use it.
class JobStore {
 public:
  // Upgrades a store of an earlier format, and refuses a later one. Only jobs of the model with
  // that fingerprint are run.
  JobStore(const StateFolder& folder, const ModelFingerprint& fingerprint, int64_t max_bytes);

  // A key keeps its tenant for good. A key that is new and alone takes the first tenant over, and
  // so does the first of several if no key has ever had that tenant.
  std::map<std::string, Tenant> assign_tenants(const std::vector<std::string>& keys);

  // Queues again the jobs that were running at a crash, or fails one that keeps causing them.
  void recover();

  void add(const JobSummary& job, const StoredRequest& request, const Idempotency& idempotency);
  // Refuses a key that came with another body.
  std::optional<std::string> find_repeated(const Tenant& tenant, const Idempotency& idempotency);

  // Throws InputError if there is none, or if it is not that tenant's.
  JobSummary find(const std::string& id, const std::optional<Tenant>& tenant = std::nullopt);
  // Newest first.
  std::vector<JobSummary> list(const JobQuery& query);
  StoredRequest request(const std::string& id);
  std::string result(const std::string& id);
  JobEvents events(const std::string& id);
  // Suspects first; then each tenant's oldest, each tenant's second oldest, and so on.
  std::vector<UnfinishedJob> unfinished(int64_t limit);
  int64_t count_of_other_models();

  // Writes the status and progress of jobs that have not ended. One that has got further than at
  // any crash is no longer a suspect.
  void update(std::span<const JobSummary> jobs);
  // `result` is JSON if it completed, and else empty.
  void finish(const JobSummary& job, std::string_view result, const JobEvents& events);
  // These overwrite what they remove, and list the pages that no job uses any more. The second
  // returns whether it erased any job.
  void erase(const std::string& id);
  bool erase_ended_before(int64_t time);
  // Sorted. They stay listed, across restarts, until they are known to be erased.
  std::vector<Digest> unused_pages();
  void forget_unused(std::span<const Digest> names);

 private:
  void upgrade_from_format_1();
  void add_pages(const std::string& id, const StoredRequest& request, const Tenant& tenant);
  void write_summary(const JobSummary& job);
  void check_room(int64_t bytes);

  std::filesystem::path folder_;
  std::string fingerprint_;
  int64_t max_bytes_;
  Database database_;
};

}  // namespace sfi
