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
#include "comm/mesh.h"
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
  bool shares_queue = false;  // reserve part of the queue, so that no client can fill it
  std::shared_ptr<TraceFile> trace;

  // Sets the fields that depend on the model, the ranks and the tiers' sizes. `config` and
  // `weights` are one member's share under `split`.
  void fit_to(const ModelConfig& config, const HostWeights& weights, int num_ranks,
              const ByTier& pages, const Split& split = {});
};

[[noreturn]] void refuse_long_prompt(const std::string& num_tokens, int64_t max_context);
// The start of that error's message.
std::string describe_long_prompt(const std::string& num_tokens, int64_t max_length);

// Drives the workers from rank 0, one round after another, on its own thread. It is thread-safe.
class Engine {
 public:
  // Blocks until every rank has reported the pages that it found on disk.
  Engine(ControlChannel& control, const EngineSettings& settings);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { shut_down(); }

  const EngineSettings& settings() const { return settings_; }
  const Mesh& mesh() const { return mesh_; }

  // The most tokens of prompt plus answer that both the context limit and the KV pools allow.
  int64_t max_length(const SfiOptions& options) const;

  // Throws InputError if a prompt of `length` tokens can never run.
  void check_fits(const SfiOptions& options, int64_t length) const;
  // Throws InputError if the pools cannot hold `batch` sequences of `length` tokens at once.
  void check_fits_pools(const SfiOptions& options, int64_t length, int64_t batch) const;
  // Throws InputError if a prompt of `length` tokens cannot run with its KV kept off the disk.
  void check_fits_memory(const SfiOptions& options, int64_t length) const;
  // Throws InputError if this many sequences or prompt tokens would not fit even an empty queue.
  void check_fits_queue(int64_t num_sequences, int64_t num_tokens) const;

  // Queues the sequences of one request, which all reach the scheduler in the same round. Each
  // `max_tokens` is lowered to the room that is left. Throws InputError, and queues none of them,
  // if one can never run or the queue is full.
  std::vector<SequenceId> submit(std::vector<Submission> submissions);
  // Cancels the sequences after the current round. Ids of sequences that have ended are ignored.
  void cancel(const std::vector<SequenceId>& ids);

  // Gives `task` to each rank's WorkerPlugin between two rounds, and returns their answers.
  std::vector<std::string> run_on_ranks(const std::string& task);
  // Returns once every rank has read the new grammar. Steps go on meanwhile. Only one thread at a
  // time may call it.
  void change_grammars(GrammarChange change);
  // Returns each rank's timeline while `work` runs. The caller must be the engine's only client.
  RankEvents trace(const std::function<void()>& work);

  // Lets the pages of a job's answer go to the disk. Call it once the job store lists them, so that
  // no crash can leave a page there that deleting the job would miss. It does not wait.
  void store_answer(AnswerPages answer);
  // Erases matching idle pages from the prefix cache, and returns their number. Blocks until they,
  // and whatever ended sequences left behind, are off the disks. Throws InputError if that fails.
  int64_t erase_idle_pages(const Erasure& erasure);

  // Refuses new sequences from now on, and lets the existing ones finish.
  void drain();
  bool has_sequences() const;
  // Fails all sequences, tells the workers to return, and joins the engine's thread. Only one
  // thread may call it.
  void shut_down();
  // Why the engine refuses new work, or nothing if it still accepts work.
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
    bool wants_tokens = true;  // false if only the prompt's scores are wanted
    bool decoding = false;     // its prefill ended in an earlier round
    std::vector<Sampled> prompt_scores;
    std::optional<Clock::time_point> admitted_at;
    Clock::time_point first_token_at;
    Clock::time_point last_token_at = Clock::now();  // at first, the time of submission
  };

  struct Queued {
    int64_t num_sequences = 0, num_tokens = 0;
  };

  void fit(SequenceRequest& request) const;
  // The caller must hold `mutex_`.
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
  void record_reports(const Plan& plan, const std::vector<Report>& reports, double seconds);
  void add_stored(const std::vector<Report>& reports);
  void follow_pools(const std::vector<Report>& reports);

  ControlChannel& control_;
  const EngineSettings settings_;
  const Mesh mesh_{control_.hosts(), settings_.scheduler.split};

  // Only the engine's thread uses these, except `metrics_`, which is thread-safe.
  Scheduler scheduler_;
  std::map<SequenceId, Active> active_;
  std::vector<RankStatus> ranks_;
  bool has_unwritten_ = false;  // some rank still has pages to write to disk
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
