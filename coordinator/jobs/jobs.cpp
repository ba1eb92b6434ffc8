#include "coordinator/jobs/jobs.h"

#include <malloc.h>

#include <ctime>
#include <set>

#include "common/ids.h"
#include "common/log.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

constexpr Seconds kChoreInterval{1};
// How far a suspect got decides whether a crash counts against it.
constexpr Seconds kSuspectInterval{0.1};
constexpr Seconds kTextInterval{3};
constexpr Seconds kFollowInterval{0.05};
constexpr Seconds kWarningInterval{60};
constexpr std::chrono::seconds kRetryInterval{10};
constexpr const char* kStopping = "the server is shutting down: its jobs go on when it is back";

JobSummary ended_as(JobStatus status, JobSummary job) {
  job.status = status;
  job.ended_at = std::time(nullptr);
  return job;
}

}  // namespace

void Jobs::Alarm::ring() {
  const std::lock_guard lock(mutex);
  is_ringing = true;
  rung.notify_one();
}

bool Jobs::Alarm::wait(Seconds timeout) {
  std::unique_lock lock(mutex);
  rung.wait_for(lock, timeout, [&] { return is_ringing; });
  return std::exchange(is_ringing, false);
}

Jobs::Jobs(Engine& engine, const ServedModel& model, Grammars& grammars, JobStore& store,
           const JobSettings& settings)
    : engine_(engine),
      model_(model),
      grammars_(grammars),
      settings_(settings),
      store_(store),
      thread_([this] { run(); }) {}

std::optional<std::string> Jobs::find_repeated(const Tenant& tenant,
                                               const Idempotency& idempotency) {
  const std::lock_guard lock(mutex_);
  return store_.find_repeated(tenant, idempotency);
}

void Jobs::check_owner(const std::string& id, const Tenant& tenant) {
  const std::lock_guard lock(mutex_);
  store_.find(id, tenant);
}

std::string Jobs::add(const Request& request, const Idempotency& idempotency,
                      const JobOrigin& origin) {
  if (request.retention == CacheRetention::in_memory) {
    throw InputError(
        "'prompt_cache_retention' cannot be in_memory for a job, which is stored on the disk: "
        "leave it out, or send a plain request",
        "prompt_cache_retention");
  }
  Answer::check(engine_, request);
  const StoredRequest stored = StoredRequest::of(request);
  const JobSummary job{.id = origin.id.empty() ? new_id("job-") : origin.id,
                       .url = request.reply.dialect->facts.path,
                       .created_at = std::time(nullptr),
                       .progress = {.prompt_tokens = request.prompt_tokens()},
                       .tenant = request.party.tenant,
                       .labels = origin.labels};
  const std::lock_guard lock(mutex_);
  if (const std::optional<std::string> reason = engine_.stop_reason()) throw PeerError(*reason);
  if (std::optional<std::string> first = store_.find_repeated(job.tenant, idempotency))
    return *std::move(first);
  store_.add(job, stored, idempotency, origin);
  alarm_->ring();
  return job.id;
}

JobSummary Jobs::summary(const std::string& id) {
  const auto found = running_.find(id);
  if (found != running_.end()) return found->second.run->summary();
  JobSummary job = store_.find(id);
  if (held_.contains(id) && !job.has_ended()) job.error = held_.at(id).reason;
  return job;
}

std::string Jobs::describe(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return describe_locked(summary(id));
}

std::string Jobs::describe_locked(const JobSummary& job) {
  const bool was_cut = job.has_ended() && job.status != JobStatus::completed;
  return job.to_text(store_.result(job.id), was_cut ? store_.events(job.id).joined() : "");
}

std::vector<JobSummary> Jobs::list(const JobQuery& query) {
  const std::lock_guard lock(mutex_);
  std::vector<JobSummary> jobs = store_.list(query);
  for (JobSummary& job : jobs) {
    if (running_.contains(job.id) || held_.contains(job.id)) job = summary(job.id);
  }
  return jobs;
}

void Jobs::follow(const std::string& id, std::shared_ptr<HttpReply> reply,
                  std::string_view last_event_id) {
  const std::lock_guard lock(mutex_);
  if (is_stopping_) throw PeerError(kStopping);
  summary(id);
  followers_.emplace(id, JobFollower(std::move(reply), last_event_id));
  alarm_->ring();
}

void Jobs::drop_run(const std::string& id) {
  if (const auto node = running_.extract(id)) engine_.cancel(node.mapped().sequences);
  held_.erase(id);
  alarm_->ring();
}

void Jobs::cancel(const std::string& id) {
  const std::lock_guard lock(mutex_);
  attempt([&] { store_ended(); });
  JobSummary job = summary(id);
  if (job.has_ended()) return;
  job.error.clear();  // why it was held
  JobEvents events;
  if (running_.contains(id)) running_.at(id).run->read([&](const JobEvents& own) { events = own; });
  store_.finish(ended_as(JobStatus::cancelled, job), "", events);
  drop_run(id);
}

void Jobs::erase(const std::string& id) {
  {
    const std::lock_guard lock(mutex_);
    store_.erase(summary(id).id);
    drop_run(id);
    owes_erasure_ = true;
  }
  const auto explain = [](const std::exception& error) {
    return fmt::format(
        "the job is deleted, and its pages will be erased as soon as they can be: {}",
        error.what());
  };
  try {
    erase_unused_pages();
  } catch (const InputError& error) {
    throw InputError(explain(error), "", error.code());
  } catch (const PeerError& error) {
    throw PeerError(explain(error));
  }
}

// It goes to the engine even with no names, since a job's last pages have none and may have
// spilled.
void Jobs::erase_unused_pages() {
  const std::lock_guard one_at_a_time(erasing_);
  std::unique_lock lock(mutex_);
  if (!owes_erasure_) return;
  const Erasure erasure{.is_for_jobs = true, .job_pages = store_.unused_pages()};
  owes_erasure_ = false;
  lock.unlock();
  try {
    engine_.erase_idle_pages(erasure);
  } catch (...) {
    lock.lock();
    owes_erasure_ = true;
    throw;
  }
  lock.lock();
  store_.forget_unused(erasure.job_pages);
}

void Jobs::end_thread() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  lock.unlock();
  alarm_->ring();
  thread_.join();
}

void Jobs::stop(bool is_drain) {
  end_thread();
  const std::lock_guard lock(mutex_);
  attempt([&] { store_ended(); });
  attempt([&] { store_text(); });
  std::vector<std::string> ids;
  ids.reserve(running_.size());
  for (const auto& [id, running] : running_) ids.push_back(id);
  attempt([&] { is_drain ? set_status(ids, JobStatus::queued) : store_progress(); });
  tell_followers();
  for (auto& [id, follower] : followers_)
    follower.end("error", error_response(503, kStopping).body);
}

void Jobs::run() {
  const auto chore_interval = [&] {
    return runs_suspect_ && !running_.empty() ? kSuspectInterval : kChoreInterval;
  };
  Clock::time_point chores_done_at, text_stored_at;
  for (Seconds pause{0};;) {
    const bool was_rung = alarm_->wait(pause);
    try {
      if (!engine_.stop_reason()) erase_unused_pages();
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      warn(error);
    }
    const std::lock_guard lock(mutex_);
    if (is_stopping_) return;
    const bool chores_are_due = Clock::now() - chores_done_at >= chore_interval();
    if (was_rung || chores_are_due) {
      attempt([&] { store_ended(); });
      attempt([&] { hold_failed(); });
      attempt([&] { start_queued(); });
    }
    if (chores_are_due) {
      attempt([&] { store_progress(); });
      attempt([&] { erase_expired(); });
      chores_done_at = Clock::now();
    }
    if (Clock::now() - text_stored_at >= kTextInterval) {
      attempt([&] { store_text(); });
      text_stored_at = Clock::now();
    }
    tell_followers();
    pause = followers_.empty() ? chore_interval() : kFollowInterval;
  }
}

// What the disk refuses stays in memory, and is tried again.
void Jobs::attempt(const std::function<void()>& chore) try {
  chore();
} catch (const std::exception& error) {
  warn(error);
}

void Jobs::warn(const std::exception& error) {
  if (warned_at_ && Clock::now() - *warned_at_ < kWarningInterval) return;
  log_warning("jobs are held up: {}", error.what());
  warned_at_ = Clock::now();
}

void Jobs::store_ended() {
  constexpr int64_t kManyTokens = 10'000;
  for (auto next = running_.begin(); next != running_.end();) {
    const auto current = next++;
    JobRun& run = *current->second.run;
    if (run.ending() != Ending::stop && run.ending() != Ending::length) continue;
    const JobSummary job = ended_as(JobStatus::completed, run.summary());
    const std::string& result = run.result();
    run.read([&](const JobEvents& events) {
      // Its choices' text is free by now, in an arena that SQLite's copies cannot reuse.
      if (job.progress.generated_tokens >= kManyTokens) ::malloc_trim(0);
      store_.finish(job, result, events, run.answer_pages().names);
    });
    engine_.store_answer(run.answer_pages());
    running_.erase(current);
  }
}

// While the engine goes on, it fails a run only for its storage, which may recover.
void Jobs::hold_failed() {
  std::erase_if(held_, [](const auto& entry) { return entry.second.until <= Clock::now(); });
  if (engine_.stop_reason()) return;
  std::vector<std::string> ids;
  for (const auto& [id, running] : running_) {
    if (running.run->ending() == Ending::failed) ids.push_back(id);
  }
  if (!ids.empty()) attempt([&] { store_text(); });
  for (const std::string& id : ids) {
    held_[id] = {running_.at(id).run->failure(), Clock::now() + kRetryInterval};
    running_.erase(id);
  }
  set_status(ids, JobStatus::queued);
}

// No job starts while a suspect has got no further than before, so that another crash can be blamed
// on it. A tenant may start a job even when others have taken every place.
void Jobs::start_queued() {
  if (engine_.stop_reason()) return;
  std::set<Tenant> served;
  for (const auto& [id, running] : running_) served.insert(running.run->summary().tenant);
  std::vector<std::string> ids;
  for (const UnfinishedJob& job :
       store_.unfinished(settings_.max_running + std::ssize(served) + std::ssize(held_))) {
    if (held_.contains(job.id)) continue;
    const bool has_place = std::ssize(running_) + std::ssize(ids) < settings_.max_running;
    if (!running_.contains(job.id) && (served.insert(job.tenant).second || has_place))
      ids.push_back(job.id);
    runs_suspect_ = job.is_suspect;
    if (job.is_suspect) break;
  }
  attempt([&] { set_status(ids, JobStatus::running); });  // first, since a job may crash at once
  std::set<Tenant> out_of_room;                           // each tenant's jobs start in order
  std::erase_if(ids, [&](const std::string& id) {
    const Tenant tenant = store_.find(id).tenant;
    if (!out_of_room.contains(tenant) && try_start(id)) return true;
    out_of_room.insert(tenant);
    return false;
  });
  set_status(ids, JobStatus::queued);
}

// A job's grammar is compiled again after a restart, or once the cache has dropped it. Any refusal
// is cached, and fails the job at its next try.
void Jobs::compile_later(Request request) {
  if (compiling_.valid() && compiling_.wait_for(Seconds(0)) != std::future_status::ready) return;
  compiling_ = std::async(std::launch::async, [this, waiting = std::move(request)]() mutable {
    grammars_.attach(waiting);
    alarm_->ring();
  });
}

// Returns false if its grammar is not ready, or the engine has no room for it yet or is stopping.
bool Jobs::try_start(const std::string& id) {
  JobSummary summary = store_.find(id);
  const StoredRequest stored = store_.request(id);
  const auto run = std::make_shared<JobRun>(summary, [alarm = alarm_] { alarm->ring(); });
  try {
    Request request = stored.restore(model_);
    request.party = {summary.tenant, true};
    if (!grammars_.try_attach(request)) {
      compile_later(std::move(request));
      return false;
    }
    running_.emplace(
        id, Running{run, Answer::start(engine_, model_.tokenizer(), std::move(request), run)});
  } catch (const InputError& error) {
    if (error.code() == "queue_full") return false;
    summary.error = error.what();
    // The default size of the KV follows the memory that happened to be free at the start.
    if (error.code() == "kv_capacity_exceeded") {
      log_warning("{} waits for a restart with more room: {}", id, summary.error);
      held_[id] = {summary.error};
      set_status({id}, JobStatus::queued);
    } else {
      store_.finish(ended_as(JobStatus::failed, summary), "", {});
    }
    alarm_->ring();
  } catch (const PeerError&) {
    return false;
  }
  return true;
}

void Jobs::store_progress() {
  std::vector<JobSummary> jobs;
  jobs.reserve(running_.size());
  for (const auto& [id, running] : running_) jobs.push_back(running.run->summary());
  store_.update(jobs);
}

// A job that is cancelled or fails after an interruption then still has its text.
void Jobs::store_text() {
  std::vector<NewEvents> additions;
  for (auto& [id, running] : running_) {
    NewEvents addition{id, running.num_stored_bytes};
    running.run->read([&](const JobEvents& events) {
      addition.events = {events.run, events.lines.substr(addition.first_byte)};
    });
    if (!addition.events.lines.empty()) additions.push_back(std::move(addition));
  }
  store_.add_events(additions);
  for (const NewEvents& addition : additions)
    running_.at(addition.id).num_stored_bytes += addition.events.lines.size();
}

void Jobs::set_status(const std::vector<std::string>& ids, JobStatus status) {
  std::vector<JobSummary> jobs;
  jobs.reserve(ids.size());
  for (const std::string& id : ids) jobs.push_back({.id = id, .status = status});
  store_.update(jobs);
}

void Jobs::erase_expired() {
  if (!store_.erase_ended_before(std::time(nullptr) - static_cast<int64_t>(settings_.retention)))
    return;
  owes_erasure_ = true;
  alarm_->ring();
}

void Jobs::tell_followers() {
  for (auto& [id, follower] : followers_) {
    try {
      tell(id, follower);
    } catch (const InputError& error) {
      follower.end("error", error_response(error).body);
    }
  }
  std::erase_if(followers_, [](const auto& entry) { return entry.second.has_left(); });
}

void Jobs::tell(const std::string& id, JobFollower& follower) {
  const JobSummary job = summary(id);
  if (job.has_ended()) {
    follower.send_text(store_.events(id));
    follower.end("done", describe_locked(job));
    return;
  }
  if (follower.wants_progress()) follower.send_progress(job);
  if (running_.contains(id))
    running_.at(id).run->read([&](const JobEvents& events) { follower.send_text(events); });
}

}  // namespace sfi
