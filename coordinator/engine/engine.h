#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/control_channel.h"
#include "coordinator/engine/metrics.h"
#include "coordinator/engine/scheduler.h"
#include "coordinator/engine/tracer.h"
#include "model/weights.h"

namespace sfi {

struct Submission {
  SequenceRequest request;
  std::shared_ptr<Listener> listener;
  Clock::time_point submitted_at = Clock::now();
};

struct EngineSettings {
  SchedulerSettings scheduler;
  int64_t page_bytes = 0;
  int64_t max_context = 0;
  int64_t max_queued_requests = 1024;  // running ones included
  int64_t max_queued_tokens = int64_t{1} << 28;
  bool shares_queue = false;  // between clients, so that none of them can fill it
  std::shared_ptr<TraceFile> trace;

  // Fills in what follows from the model and the ranks.
  void fit_to(const ModelConfig& config, const HostWeights& weights, int num_ranks,
              const ByTier& pages);
};

[[noreturn]] void refuse_long_prompt(const std::string& num_tokens, int64_t max_context);

// Drives the workers from rank 0, one round after another, on a thread of its own.
// Safe from any thread.
class Engine {
 public:
  // Waits until the ranks have told of their stored pages.
  Engine(ControlChannel& control, const EngineSettings& settings);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { shut_down(); }

  const EngineSettings& settings() const { return settings_; }

  // Of a prompt and its answer, within both the context and the pools.
  int64_t max_length(const SfiOptions& options) const;

  // Throws InputError if a prompt of `length` tokens can never run.
  void check_fits(const SfiOptions& options, int64_t length) const;
  // The same for `batch` sequences of `length` tokens, answers included, at once.
  void check_fits_pools(const SfiOptions& options, int64_t length, int64_t batch) const;
  // The same for a prompt whose KV must stay off the disk.
  void check_fits_memory(const SfiOptions& options, int64_t length) const;
  // The same for sequences that together could never be in the queue.
  void check_fits_queue(int64_t num_sequences, int64_t num_tokens) const;

  // The sequences are one request, of one party, and join in the same round. `max_tokens` is cut to
  // the room that is left. Throws InputError, and takes none of them, if one can never run or the
  // queue is full.
  std::vector<SequenceId> submit(std::vector<Submission> submissions);
  // Takes effect after the present round. An id that has ended is ignored.
  void cancel(const std::vector<SequenceId>& ids);

  // Gives `task` to each rank's WorkerPlugin between two rounds, and returns their answers.
  std::vector<std::string> run_on_ranks(const std::string& task);
  // What each rank does while `work` runs. The caller is the only client.
  RankEvents trace(const std::function<void()>& work);

  // It waits until they are off the disks, with all that ended or cancelled sequences left there,
  // and returns how many there were. Throws InputError if some could not be erased.
  int64_t erase_idle_pages(const Erasure& erasure);

  // Takes no more sequences, and lets those that it has go on.
  void drain();
  bool has_sequences() const;
  // Fails what is running, lets the workers return, and waits for that. One thread may call it.
  void shut_down();
  // Why the engine takes no more work, if so.
  std::optional<std::string> stop_reason() const;
  EngineStatus status() const;
  std::string metrics_text() const;

 private:
  struct Active {
    std::shared_ptr<Listener> listener;
    Tenant tenant{};
    int64_t prompt_tokens = 0;
    Outcome outcome;
    bool ended = false;
    bool wants_tokens = true;  // or only its prompt's scores
    bool decoding = false;     // its prefill ended in an earlier round
    std::vector<Sampled> prompt_scores;
    std::optional<Clock::time_point> admitted_at;
    Clock::time_point first_token_at;
    Clock::time_point last_token_at = Clock::now();  // or its submission
  };

  struct Queued {
    int64_t num_sequences = 0, num_tokens = 0;
  };

  void fit(SequenceRequest& request) const;
  // It needs the mutex.
  void check_has_room(const Party& party, const Queued& more) const;
  int64_t erase_now(const Erasure& erasure);
  void expire_pages();
  // Runs one of a listener's calls. If that throws, its sequence fails and the others go on.
  static void tell(Active& active, const std::function<void()>& call);
  void between_rounds(const std::function<void()>& task);
  void run_tasks();
  void run();
  bool take_requests(bool wait);
  void publish_progress();
  void retire_ended();
  void fail_all(const std::string& reason);
  void broadcast(const Plan& plan);

  // These are in round.cpp.
  std::vector<Report> run_round(Plan plan);
  std::vector<Report> hear_ranks(const Plan& plan, Clock::time_point sent_at);
  std::vector<SequenceId> lose(const LostPages& pages, const Plan& plan);
  void record(const WorkerMessage& message, const std::vector<SequenceId>& spoilt);
  void record(const GeneratedToken& token);
  void record(const PromptScore& score);
  void record(const Observation& observation);
  void record(const SupportShares& shares);
  void record_reports(const Plan& plan, const std::vector<Report>& reports, double seconds);
  void follow_pools(const std::vector<Report>& reports);

  ControlChannel& control_;
  const EngineSettings settings_;

  // These belong to the thread.
  Scheduler scheduler_;
  std::map<SequenceId, Active> active_;
  std::vector<RankStatus> ranks_;
  bool has_unwritten_ = false;  // pages, on some rank
  Clock::time_point progress_told_at_;
  std::optional<Clock::time_point> expired_at_;
  Metrics metrics_;
  Tracer tracer_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<SequenceId, Submission> submitted_;
  std::vector<SequenceId> cancelled_;
  std::vector<std::packaged_task<void()>> tasks_;
  SequenceId next_id_ = 0;
  Queued queued_;
  std::map<Tenant, Queued> queued_by_tenant_;
  std::optional<std::string> stop_reason_;
  bool is_ending_ = false;
  EngineStatus status_;

  std::thread thread_;
};

}  // namespace sfi
