// The checks that accept or refuse new sequences. They run on the clients' threads.
#include <algorithm>

#include "coordinator/engine/engine.h"
#include "worker/slow/step_layout.h"

namespace sfi {

// Clients match on these words, and then compact their history: Anthropic's on the first four, and
// OpenAI's on "this model's maximum context length is".
std::string describe_long_prompt(const std::string& num_tokens, int64_t max_length) {
  return fmt::format(
      "prompt is too long: {} tokens > {} maximum, since this model's maximum context length is {} "
      "tokens, the answer included",
      num_tokens, std::max<int64_t>(max_length - 1, 0), max_length);
}

void refuse_long_prompt(const std::string& num_tokens, int64_t max_context) {
  throw InputError(describe_long_prompt(num_tokens, max_context) +
                       ". Shorten it, or raise the limit with --max-context or --rope-scaling",
                   "prompt", "context_length_exceeded");
}

void Engine::check_fits(const SfiOptions& options, int64_t length) const {
  check_options(options);
  if (length == 0) throw InputError("the prompt is empty: give some text", "prompt");
  if (length >= settings_.max_context) {
    refuse_long_prompt(std::to_string(length), settings_.max_context);
  }
  const int64_t longest = max_length(options);
  if (length < longest) return;
  try {
    check_fits_pools(options, length + 1, 1);
  } catch (const InputError& error) {
    throw InputError(
        fmt::format("{}. On this server, {}", describe_long_prompt(std::to_string(length), longest),
                    error.what()),
        error.field(), error.code());
  }
}

void Engine::check_fits_pools(const SfiOptions& options, int64_t length, int64_t batch) const {
  const PoolSize pools = settings_.scheduler.pools();
  const auto check = [&](int64_t needed, int64_t room, const char* what, const char* remedy) {
    if (batch * needed <= room) return;
    throw InputError(
        fmt::format("{} of {} tokens needs {} of {} on each rank, and there is room for {}: {}",
                    batch == 1 ? "a sequence" : fmt::format("a batch of {}, each", batch), length,
                    format_bytes(batch * needed * settings_.page_bytes), what,
                    format_bytes(room * settings_.page_bytes), remedy),
        "prompt", "kv_capacity_exceeded");
  };
  check(pools.pages_needed(options, length), pools.pages, "KV",
        "raise --kv-device, --kv-host or --kv-disk, or add ranks");
  check(pools.device_pages_needed(options, length), pools.device_pages(),
        pools.state.is_empty() ? "device memory for its working set and newest pages"
                               : "device memory for its state, working set and newest pages",
        "raise --kv-device, or lower 'budget'");
}

void Engine::check_fits_memory(const SfiOptions& options, int64_t length) const {
  const int64_t longest =
      settings_.scheduler.pools_for({.stays_in_memory = true}).max_length(options);
  if (length < longest) return;
  throw InputError(
      fmt::format(
          "the prompt has {} tokens, and device memory holds {}: leave out "
          "'prompt_cache_retention', raise --kv-device, or start the server with --kv-disk 0",
          length, longest),
      "prompt_cache_retention", "kv_capacity_exceeded");
}

void Engine::fit(SequenceRequest& request) const {
  SequenceSettings& settings = request.settings;
  if (!settings_.scheduler.has_support) {  // then a fast step could drop nothing
    if (settings.options.mode == Mode::sfi) settings.options.mode = Mode::dense;
    settings.support_bins = {};
  }
  check_fits(settings.options, request.prompt_end());
  settings_.scheduler.fit_sparse_rows(request);
  const int64_t longest = settings_.scheduler.pools_for(request).max_length(settings.options);
  const int64_t room = std::min(settings_.max_context, longest) - request.prompt_end();
  if (request.stays_in_memory) check_fits_memory(settings.options, request.prompt_end());
  settings.max_tokens = static_cast<int32_t>(std::min<int64_t>(settings.max_tokens, room));
  const SchedulerSettings& limits = settings_.scheduler;
  limits.raise_budget(request);
  limits.fit_sketch(request);
  const int64_t num_pages = limits.pools().context_pages(request.prompt_end());
  int32_t& rows = settings.options.prompt_rows;
  while (rows > 2 && evidence_size(limits.heads, rows, num_pages) * int64_t{sizeof(float)} >
                         limits.max_tail_evidence_bytes)
    --rows;
}

void Engine::check_fits_queue(int64_t num_sequences, int64_t num_tokens) const {
  if (num_sequences <= settings_.max_queued_requests && num_tokens <= settings_.max_queued_tokens)
    return;
  throw InputError(
      fmt::format(
          "the request has {} sequence(s) with {} prompt tokens, and the whole queue may "
          "hold {} (--max-queued-requests) with {} (--max-queued-tokens): split it, or raise those",
          num_sequences, num_tokens, settings_.max_queued_requests, settings_.max_queued_tokens),
      "prompt");
}

// The last sixteenth of the queue is reserved for tenants that hold little of it. Single sequences
// that are not jobs may use half of that reserve, or all if their tenant holds at most half of the
// queue. An empty queue takes any request that fits.
void Engine::check_has_room(const Party& party, const Queued& more) const {
  const auto found = queued_by_tenant_.find(party.tenant);
  const Queued own = found == queued_by_tenant_.end() ? Queued{} : found->second;
  const bool is_modest = !party.is_job && more.num_sequences == 1;
  const auto fits = [&](int64_t Queued::* field, int64_t limit) {
    int64_t kept = limit / (is_modest ? 32 : 16);
    if (!settings_.shares_queue || queued_.num_sequences == 0 ||
        own.*field + more.*field <= limit / (is_modest ? 2 : 32))
      kept = 0;
    return queued_.*field + more.*field <= limit - kept;
  };
  if (fits(&Queued::num_sequences, settings_.max_queued_requests) &&
      fits(&Queued::num_tokens, settings_.max_queued_tokens))
    return;
  throw InputError(fmt::format("the queue is at its limit of {} requests (--max-queued-requests) "
                               "or {} prompt tokens (--max-queued-tokens): try again later",
                               settings_.max_queued_requests, settings_.max_queued_tokens),
                   "", "queue_full");
}

std::vector<SequenceId> Engine::submit(std::vector<Submission> submissions) {
  int64_t num_tokens = 0;
  for (Submission& submission : submissions) {
    fit(submission.request);
    num_tokens += std::ssize(submission.request.prompt);
  }
  check_fits_queue(std::ssize(submissions), num_tokens);
  const std::lock_guard lock(mutex_);
  if (stop_reason_) throw PeerError(*stop_reason_);
  const Party party = submissions.empty() ? Party{} : submissions.front().request.party;
  check_has_room(party, {std::ssize(submissions), num_tokens});
  for (Queued* queued : {&queued_, &queued_by_tenant_[party.tenant]}) {
    queued->num_sequences += std::ssize(submissions);
    queued->num_tokens += num_tokens;
  }
  std::vector<SequenceId> ids;
  for (Submission& submission : submissions) {
    ids.push_back(next_id_++);
    submission.request.party.request = ids.front();
    submitted_.emplace(ids.back(), std::move(submission));
  }
  changed_.notify_one();
  return ids;
}

int64_t Engine::max_length(const SfiOptions& options) const {
  return std::min(settings_.max_context, settings_.scheduler.pools().max_length(options));
}

void Engine::cancel(const std::vector<SequenceId>& ids) {
  const std::lock_guard lock(mutex_);
  cancelled_.insert(cancelled_.end(), ids.begin(), ids.end());
}

}  // namespace sfi
