// The engine's main loop, and the tasks that it runs between rounds. submissions.cpp accepts new
// sequences, and round.cpp runs one round.
#include "coordinator/engine/engine.h"

#include <malloc.h>

#include <algorithm>

#include "comm/wire.h"
#include "common/log.h"

namespace sfi {

namespace {

constexpr Seconds kIdleCheck{0.25};

void check_storage(const std::vector<Report>& reports) {
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].error.empty()) continue;
    throw InputError(fmt::format("on rank {}, {}", rank, reports[rank].error), "",
                     "storage_failed");
  }
}

}  // namespace

void EngineSettings::fit_to(const ModelConfig& config, const HostWeights& weights, int num_ranks,
                            const ByTier& pages, const Split& split) {
  page_bytes = PageLayout(config).page_bytes();
  scheduler.num_ranks = num_ranks / split.head_parts;
  scheduler.split = split;
  const PoolSize pools = PoolSize::of(scheduler.num_ranks, pages, config);
  scheduler.pool_pages = pools.pages;
  scheduler.cold_pages = pools.cold_pages;
  scheduler.memory_pages = pages.device + pages.host;
  scheduler.heads = config.heads;
  scheduler.state = pools.state;
  scheduler.has_support = config.num_layers(Mixer::full) > 0;
  scheduler.sketches = SketchPlaces::of(config.heads, PageLayout(config).num_lists());
  scheduler.cost = ModelCost::of(config, weights, split);
  // More room for evidence lets more sequences refresh in one step, reading a shared prefix once.
  scheduler.max_evidence_bytes =
      std::max(scheduler.max_evidence_bytes, pages.device * page_bytes / 64);
}

Engine::Engine(ControlChannel& control, const EngineSettings& settings)
    : control_(control),
      settings_(settings),
      scheduler_(settings.scheduler),
      ranks_(control.size()),
      tracer_(control.size(), settings.trace) {
  run_round(scheduler_.bare_plan());
  expire_pages();
  if (const int64_t count = scheduler_.num_idle_pages()) {
    log_info("found {} stored pages, with {}", count,
             settings.scheduler.state.is_empty() ? fmt::format("{} tokens", count * kPageTokens)
                                                 : "tokens or saved states");
  }
  publish_progress();
  thread_ = std::thread([this] { run(); });
}

std::vector<std::string> Engine::run_on_ranks(const std::string& task) {
  std::vector<Report> reports;
  between_rounds([&] {
    Plan plan = scheduler_.bare_plan();
    plan.task = task;
    reports = run_round(std::move(plan));
  });
  check_storage(reports);
  std::vector<std::string> answers(reports.size());
  std::ranges::transform(reports, answers.begin(), &Report::task_result);
  return answers;
}

void Engine::change_grammars(GrammarChange change) {
  constexpr Seconds kPause{0.005};
  std::vector<Report> reports;
  do {
    std::this_thread::sleep_for(kPause);
    between_rounds([&] {
      Plan plan = scheduler_.bare_plan();
      plan.grammars = std::exchange(change, {});
      plan.asks_of_grammar = true;
      reports = run_round(std::move(plan));
    });
    check_storage(reports);
  } while (std::ranges::any_of(reports, &Report::is_reading_grammar));
}

RankEvents Engine::trace(const std::function<void()>& work) {
  between_rounds([&] { tracer_.start_keeping(); });
  work();
  RankEvents events;
  between_rounds([&] { events = tracer_.stop_keeping(); });
  return events;
}

void Engine::store_answer(AnswerPages answer) {
  if (answer.names.empty()) return;
  const std::lock_guard lock(mutex_);
  tasks_.emplace_back([this, pages = std::move(answer)] { scheduler_.store_answer(pages); });
  changed_.notify_one();
}

int64_t Engine::erase_idle_pages(const Erasure& erasure) {
  int64_t count = 0;
  between_rounds([&] {
    take_requests(false);  // so that sequences just cancelled release their pages
    retire_ended();
    count = erase_now(erasure);
  });
  return count;
}

int64_t Engine::erase_now(const Erasure& erasure) {
  int64_t count = scheduler_.erase_idle_pages(erasure);
  Plan plan = scheduler_.bare_plan();
  plan.erasures = {erasure};
  const std::vector<Report> reports = run_round(std::move(plan));
  retire_ended();
  publish_progress();
  check_storage(reports);
  for (const Report& report : reports) count += report.num_erased;
  return count;
}

void Engine::expire_pages() try {
  const Seconds interval(std::min(settings_.scheduler.page_retention / 4, 600.0));
  if (expired_at_ && Clock::now() - *expired_at_ < interval) return;
  expired_at_ = Clock::now();
  const int64_t count =
      erase_now({.used_before = unix_nanoseconds() - settings_.scheduler.retention_nanoseconds()});
  if (count > 0) log_info("erased {} page(s) that have outlived --kv-retention", count);
} catch (const InputError& error) {
  log_warning("{}", error.what());
}

void Engine::tell(Active& active, const std::function<void()>& call) try {
  call();
} catch (const std::exception& error) {
  log_warning("a request failed: {}", error.what());
  active.ended = true;
  active.outcome.ending = Ending::failed;
  active.outcome.error = fmt::format(
      "the server could not hold the answer ({}): ask for less, or try again later", error.what());
}

// Runs `task` on the engine's thread, and waits for it.
void Engine::between_rounds(const std::function<void()>& task) {
  std::unique_lock lock(mutex_);
  if (stop_reason_) throw PeerError(*stop_reason_);
  std::future<void> done = tasks_.emplace_back(task).get_future();
  lock.unlock();
  changed_.notify_one();
  try {
    done.get();
  } catch (const std::future_error&) {  // the engine stopped first
    throw PeerError(stop_reason().value_or(""));
  }
}

void Engine::run_tasks() {
  std::unique_lock lock(mutex_);
  std::vector<std::packaged_task<void()>> tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (std::packaged_task<void()>& task : tasks) task();
}

void Engine::drain() {
  const std::lock_guard lock(mutex_);
  if (!stop_reason_) stop_reason_ = "the server is shutting down";
}

bool Engine::has_sequences() const {
  const std::lock_guard lock(mutex_);
  return !is_ending_ && queued_.num_sequences > 0;
}

void Engine::shut_down() {
  if (!thread_.joinable()) return;
  drain();
  {
    const std::lock_guard lock(mutex_);
    is_ending_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

std::optional<std::string> Engine::stop_reason() const {
  const std::lock_guard lock(mutex_);
  return stop_reason_;
}

EngineStatus Engine::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

std::string Engine::metrics_text() const { return metrics_.as_text(status()); }

void Engine::run() try {
  Clock::time_point busy_at = Clock::time_point::max();
  for (bool idle = false; take_requests(idle);) {
    retire_ended();
    run_tasks();
    expire_pages();
    std::optional<Plan> plan = scheduler_.next_plan();
    if (!plan && has_unwritten_) plan = scheduler_.bare_plan();
    idle = !plan;
    if (plan) {
      run_round(std::move(*plan));
      busy_at = Clock::now();
    } else if (Clock::now() - busy_at >= kIdleCheck) {
      ::malloc_trim(0);  // the allocator would keep the small blocks of all that ran
      busy_at = Clock::time_point::max();
    }
    retire_ended();
    publish_progress();
  }
  fail_all(stop_reason().value_or(""));
  Plan last = scheduler_.bare_plan();
  last.last = true;
  broadcast(last);
} catch (const std::exception& error) {
  control_.fail(error.what());
  fail_all(error.what());
}

// Returns false once the engine should stop.
bool Engine::take_requests(bool wait) {
  std::unique_lock lock(mutex_);
  if (wait)
    changed_.wait_for(lock, kIdleCheck,
                      [&] { return is_ending_ || !tasks_.empty() || !submitted_.empty(); });
  control_.check();
  for (auto& [id, submission] : std::exchange(submitted_, {})) {
    Active& active = active_[id];
    active.outcome.recall = submission.request.settings.options.recall;
    active.listener = std::move(submission.listener);
    active.tenant = submission.request.party.tenant;
    active.prompt_tokens = std::ssize(submission.request.prompt);
    active.last_token_at = submission.submitted_at;
    active.wants_tokens = submission.request.settings.max_tokens > 0;
    if (submission.request.scores_prompt && !active.wants_tokens)
      submission.request.settings.max_tokens = 1;
    if (submission.request.settings.max_tokens > 0) {
      scheduler_.add(id, std::move(submission.request));
    } else {
      active.outcome.ending = Ending::length;
      active.ended = true;
    }
  }
  for (const SequenceId id : std::exchange(cancelled_, {})) {
    if (const auto found = active_.find(id); found != active_.end()) found->second.ended = true;
  }
  return !is_ending_;
}

void Engine::broadcast(const Plan& plan) {
  const std::string bytes = wire::encode(plan);
  for (int rank = control_.size() - 1; rank >= 0; --rank)
    control_.send(rank, Mailbox::worker, bytes);
}

void Engine::publish_progress() {
  constexpr Seconds kInterval{0.05};
  EngineStatus status{.num_waiting = scheduler_.num_waiting(),
                      .num_running = std::ssize(active_) - scheduler_.num_waiting(),
                      .num_evictions = scheduler_.num_evictions(),
                      .num_idle_pages = scheduler_.num_idle_pages(),
                      .ranks = ranks_};
  for (int rank = 0; rank < control_.size(); ++rank)
    status.ranks[rank].num_decoding = scheduler_.num_decoding()[mesh_.ring_index_of(rank)];
  {
    const std::lock_guard lock(mutex_);
    status_ = std::move(status);
  }
  if (Clock::now() - progress_told_at_ < kInterval) return;
  progress_told_at_ = Clock::now();
  for (auto& entry : active_) {
    const Progress progress{scheduler_.prefilled_tokens(entry.first),
                            scheduler_.seconds_left(entry.first)};
    tell(entry.second, [&] { entry.second.listener->on_progress(progress); });
  }
}

void Engine::retire_ended() {
  for (auto next = active_.begin(); next != active_.end();) {
    const auto current = next++;
    Active& active = current->second;
    if (!active.ended) continue;
    active.outcome.answer_pages = scheduler_.remove(current->first);
    {
      const std::lock_guard lock(mutex_);
      for (Queued* queued : {&queued_, &queued_by_tenant_[active.tenant]}) {
        --queued->num_sequences;
        queued->num_tokens -= active.prompt_tokens;
      }
    }
    metrics_.endings.Add({{"ending", name_of(active.outcome.ending)}}).Increment();
    tell(active, [&] { active.listener->on_end(active.outcome); });
    active_.erase(current);
  }
}

void Engine::fail_all(const std::string& reason) {
  std::unique_lock lock(mutex_);
  stop_reason_ = reason;
  is_ending_ = true;
  tasks_.clear();
  for (auto& [id, submission] : std::exchange(submitted_, {})) {
    active_[id].listener = std::move(submission.listener);
  }
  lock.unlock();
  for (auto& [id, active] : std::exchange(active_, {})) {
    active.outcome.ending = Ending::failed;
    active.outcome.error = reason;
    active.listener->on_end(active.outcome);
  }
}

}  // namespace sfi
