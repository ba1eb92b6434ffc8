#pragma once

#include <condition_variable>
#include <map>
#include <thread>

#include "coordinator/jobs/job_follower.h"
#include "coordinator/jobs/job_run.h"
#include "coordinator/jobs/job_store.h"

namespace sfi {

struct JobSettings {
  int64_t max_running = 16;
  double retention = 7 * 24 * 3600;  // seconds after a job ends
  int64_t max_store_bytes = 10 * kGiB;
};

// Takes jobs from the store through the engine and back, on a thread of its own. Safe from any
// thread but the engine's, which never waits for the disk. Calls throw InputError.
class Jobs {
 public:
  // The first three outlive it.
  Jobs(Engine& engine, const ServedModel& model, JobStore& store, const JobSettings& settings);
  Jobs(const Jobs&) = delete;
  Jobs& operator=(const Jobs&) = delete;
  ~Jobs() { end_thread(); }

  // These two return the job's id.
  std::optional<std::string> find_repeated(const Tenant& tenant, const Idempotency& idempotency);
  std::string add(const Request& request, const Idempotency& idempotency);

  // Throws as for a job that does not exist, unless it is that tenant's.
  void check_owner(const std::string& id, const Tenant& tenant);
  // As JSON, with its result.
  std::string describe(const std::string& id);
  std::vector<JobSummary> list(const JobQuery& query);
  void follow(const std::string& id, std::shared_ptr<HttpReply> reply,
              std::string_view last_event_id);
  // A job that has ended stays as it is.
  void cancel(const std::string& id);
  // Waits until the pages that only this job used are off the disks too.
  void erase(const std::string& id);

  // Ends the event streams. Running jobs go back to the queue if it `is_drain`; otherwise the next
  // start counts a crash. One thread may call it.
  void stop(bool is_drain);

 private:
  // Of a queued job that this server has no room for.
  struct Hold {
    std::string reason;
    Clock::time_point until = Clock::time_point::max();
  };

  struct Running {
    std::shared_ptr<JobRun> run;
    std::vector<SequenceId> sequences;
  };

  // The engine may call back after this object is gone.
  struct Alarm {
    std::mutex mutex;
    std::condition_variable rung;
    bool is_ringing = true;

    void ring();
    // Returns whether it was rung.
    bool wait(Seconds timeout);
  };

  // These need the mutex.
  JobSummary summary(const std::string& id);
  void attempt(const std::function<void()>& chore);
  void warn(const std::exception& error);
  void store_ended();
  void hold_failed();
  void start_queued();
  bool try_start(const std::string& id);
  void store_progress();
  void erase_expired();
  void tell_followers();
  void tell(const std::string& id, JobFollower& follower);
  void drop_run(const std::string& id);
  void set_status(const std::vector<std::string>& ids, JobStatus status);

  // It waits for the engine, so the caller must not hold the mutex.
  void erase_unused_pages();
  void run();
  void end_thread();

  Engine& engine_;
  const ServedModel& model_;
  const JobSettings settings_;
  const std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();

  std::mutex erasing_;  // taken before the other
  std::mutex mutex_;
  JobStore& store_;
  std::map<std::string, Running> running_;
  std::map<std::string, Hold> held_;
  std::multimap<std::string, JobFollower> followers_;
  std::optional<Clock::time_point> warned_at_;
  bool runs_suspect_ = false;
  bool owes_erasure_ = !store_.unused_pages().empty();  // of pages
  bool is_stopping_ = false;

  std::thread thread_;
};

}  // namespace sfi
