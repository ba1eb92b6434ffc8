#pragma once

#include <condition_variable>
#include <map>
#include <thread>

#include "coordinator/grammars/grammars.h"
#include "coordinator/jobs/job_follower.h"
#include "coordinator/jobs/job_run.h"
#include "coordinator/jobs/job_store.h"

namespace sfi {

struct JobSettings {
  int64_t max_running = 16;
  double retention = 7 * 24 * 3600;  // seconds after a job ends
  int64_t max_store_bytes = 10 * kGiB;
};

// Runs stored jobs on the engine and stores their results, on its own thread. Any thread may call
// it except the engine's, which must never wait for the disk. Calls may throw InputError.
class Jobs {
 public:
  // The first four must outlive this object.
  Jobs(Engine& engine, const ServedModel& model, Grammars& grammars, JobStore& store,
       const JobSettings& settings);
  Jobs(const Jobs&) = delete;
  Jobs& operator=(const Jobs&) = delete;
  ~Jobs() { end_thread(); }

  // These two return the job's id.
  std::optional<std::string> find_repeated(const Tenant& tenant, const Idempotency& idempotency);
  std::string add(const Request& request, const Idempotency& idempotency,
                  const JobOrigin& origin = {});

  const JobSettings& settings() const { return settings_; }
  // Runs `work` with the store to itself.
  auto with_store(const auto& work) {
    const std::lock_guard lock(mutex_);
    return work(store_);
  }

  // Throws the same error for another tenant's job, or one that has a parent, as for one that does
  // not exist.
  void check_owner(const std::string& id, const Tenant& tenant);
  // Returns the job as JSON, with its result, or with the text that it had if it was cut short.
  std::string describe(const std::string& id);
  std::vector<JobSummary> list(const JobQuery& query);
  void follow(const std::string& id, std::shared_ptr<HttpReply> reply,
              std::string_view last_event_id);
  // Cancelling a job that has ended does nothing.
  void cancel(const std::string& id);
  // Deletes the job, and blocks until the KV pages that only it used are off the disks too.
  void erase(const std::string& id);

  // Stops the thread and ends the event streams. If `is_drain`, running jobs go back to the queue;
  // otherwise the next start treats them as crashed. Only one thread may call it.
  void stop(bool is_drain);

 private:
  // Why a queued job cannot start now, and until when it is held back.
  struct Hold {
    std::string reason;
    Clock::time_point until = Clock::time_point::max();
  };

  struct Running {
    std::shared_ptr<JobRun> run;
    std::vector<SequenceId> sequences;
    size_t num_stored_bytes = 0;  // of its events
  };

  // Wakes the jobs' thread. It is shared, because the engine may ring it after Jobs is destroyed.
  struct Alarm {
    std::mutex mutex;
    std::condition_variable rung;
    bool is_ringing = true;

    void ring();
    // Returns whether it was rung.
    bool wait(Seconds timeout);
  };

  // The caller of these must hold `mutex_`.
  JobSummary summary(const std::string& id);
  void attempt(const std::function<void()>& chore);
  void warn(const std::exception& error);
  void store_ended();
  void hold_failed();
  void start_queued();
  bool try_start(const std::string& id);
  void compile_later(Request request);
  void store_progress();
  void store_text();
  std::string describe_locked(const JobSummary& job);
  void erase_expired();
  void tell_followers();
  void tell(const std::string& id, JobFollower& follower);
  void drop_run(const std::string& id);
  void set_status(const std::vector<std::string>& ids, JobStatus status);

  // This waits for the engine, so the caller must not hold `mutex_`.
  void erase_unused_pages();
  void run();
  void end_thread();

  Engine& engine_;
  const ServedModel& model_;
  Grammars& grammars_;
  const JobSettings settings_;
  const std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();

  std::mutex erasing_;  // locked before `mutex_`
  std::mutex mutex_;
  JobStore& store_;
  std::map<std::string, Running> running_;
  std::map<std::string, Hold> held_;
  std::multimap<std::string, JobFollower> followers_;
  std::optional<Clock::time_point> warned_at_;
  bool runs_suspect_ = false;
  bool owes_erasure_ = !store_.unused_pages().empty();  // pages await erasure
  bool is_stopping_ = false;

  std::future<void> compiling_;
  std::thread thread_;
};

}  // namespace sfi
