// Admission, memory and estimates. fair_shares.cpp keeps one client from taking every place,
// step_builder.cpp chooses the rows of a step, lone_chunks.cpp divides a large chunk between
// rounds, sparse_prefills.cpp names sparse pages, drafting.cpp plans drafts, sketches.cpp finds
// room for recall, states.cpp saves and restores states, and recovery.cpp deals with failing
// storage.
#include "coordinator/engine/scheduler.h"

#include <cmath>
#include <set>

#include "coordinator/engine/draft_policy.h"
#include "model/generation_config.h"

namespace sfi {

Scheduler::Scheduler(const SchedulerSettings& settings)
    : settings_(settings),
      pools_(settings.pools()),
      ledger_(pools_, settings.split.num_sharers()),
      pages_(settings.num_ranks, settings.pool_pages, settings.retention_nanoseconds(),
             settings.state),
      cost_(settings.cost, settings.num_ranks,
            settings.memory_pages * settings.num_ranks * kPageTokens) {
  if (settings.fixed_speeds) cost_.fix(*settings.fixed_speeds);
}

void Scheduler::add(SequenceId id, SequenceRequest request) {
  const SequenceSettings& settings = request.settings;
  expect(!request.prompt.empty() && settings.max_tokens > 0 &&
             request.plugin.supplied_tokens % kPageTokens == 0 &&
             request.prompt_end() + settings.max_tokens <=
                 settings_.pools_for(request).max_length(settings.options),
         "a request that was checked");
  expect(request.names.pages.empty() ||
             (request.plugin.supplied_tokens == 0 && !request.scores_prompt),
         "only dense KV to be shared, and only by a sequence that may skip rows");
  SequenceState& state = waiting_[id];
  state.request = std::move(request);
  if (const MakeDrafter& make = state.request.make_drafter; state.options().mode == Mode::exact)
    state.drafter = make ? make() : std::make_unique<DraftPolicy>();
  // Exact mode's answer does not depend on its first support, so its tail stops at a page's start,
  // and it shares as many pages as dense mode.
  if (SfiOptions& options = state.request.settings.options;
      state.drafter && state.request.settings.support_bins.count == 0) {
    const auto in_last_page =
        static_cast<int32_t>((state.request.prompt_end() - 1) % kPageTokens + 1);
    options.prompt_rows = std::min(options.prompt_rows, in_last_page);
  }
  // The prompt's tail is never taken from the prefix cache: it gives the first token and support.
  std::vector<Digest>& names = state.request.names.pages;
  names.resize(std::min<size_t>(names.size(), state.chunk_rows_left() / kPageTokens));
  name_sparse_pages(state.request);
}

AnswerPages Scheduler::remove(SequenceId id) {
  waiting_.erase(id);
  auto node = running_.extract(id);
  if (!node) return {};
  AnswerPages answer = pages_.keep_answer(node.mapped());
  release(id, node.mapped());
  return answer;
}

void Scheduler::release(SequenceId id, SequenceState& state) {
  release_sketch(state);
  pages_.release(state);
  state.reservation.num_held_by_others = pages_.prefixes().num_held(state.request.names);
  ledger_.remove(state.reservation);
  released_.push_back(id);
  static_cast<Residence&>(state) = {};
}

// Evicts a running sequence to the queue. Its KV is later recomputed from its prompt and tokens.
void Scheduler::restart(SequenceStates::iterator running) {
  release(running->first, running->second);
  waiting_.insert(running_.extract(running));
}

int64_t Scheduler::reserved_length(const SequenceState& state) const {
  return state.request.prompt_end() +
         std::min<int64_t>(state.request.settings.max_tokens,
                           std::ssize(state.generated) + settings_.allowance);
}

// The pages that the sequence would need on the fullest rank if it were admitted alone.
int64_t Scheduler::pages_needed(const SequenceState& state) const {
  return pools_.context_pages(reserved_length(state)) +
         pools_.decoding_pages(state.options(), state.request.longest()) +
         settings_.sketch_pages(state.request) + settings_.summary_pages(state.request);
}

std::optional<Reservation> Scheduler::place(const SequenceState& state,
                                            const PageLedger& ledger) const {
  const SequenceRequest& request = state.request;
  const PrefixIndex& prefixes = pages_.prefixes();
  std::vector<int64_t> sketch_pages;
  for (const std::span<const int64_t> shared : find_shared_sketches(state))
    sketch_pages.push_back(settings_.sketch_pages(request) - std::ssize(shared));
  return ledger.place(
      {.num_pages = ceil_div(reserved_length(state), kPageTokens),
       .num_working_pages = PoolSize::working_pages(state.options(), request.longest()),
       .num_written_pages = settings_.pools().written_pages(state.options(), request.longest()),
       .num_held_by_others = prefixes.num_held(request.names),
       .stays_in_device = settings_.keeps_in_device(request),
       .num_state_pages = pools_.state_pages(state.options(), request.longest()),
       .num_summary_pages = settings_.summary_pages(request)},
      prefixes.first_owner(request.names, settings_.num_ranks), sketch_pages);
}

// Whether `state` would fit if only sequences up to `id` were running. Shared pages that changed
// hands since their admission are not counted, which errs towards letting no request overtake.
bool Scheduler::fits_without_those_after(SequenceId id, const SequenceState& state) const {
  PageLedger earlier(pools_);
  std::set<int64_t> counted;
  for (const auto& [other, running] : running_) {
    if (other > id) break;
    earlier.add(running.reservation);
    const int64_t num_before = std::ssize(counted);
    counted.insert(running.sketch_pages.begin(), running.sketch_pages.end());
    earlier.count_sketch_pages(running.reservation.decoding_rank, std::ssize(counted) - num_before);
  }
  return place(state, earlier).has_value();
}

// An eighth of the places is kept for short requests.
bool Scheduler::has_long_place() const {
  return std::ranges::count_if(running_, [](const auto& entry) {
           return !entry.second.is_short();
         }) < settings_.max_running - settings_.max_running / 8;
}

bool Scheduler::has_place_for(const SequenceState& state) const {
  return std::ssize(running_) < settings_.max_running &&
         (state.is_short() || state.request.starts_with_others || has_long_place());
}

// Admits in order of arrival. Later requests may overtake one that does not fit, until it would fit
// but for them. Short ones may go on overtaking until it would fit but for the short ones alone.
void Scheduler::admit_waiting(Plan& plan) {
  const SequenceId next_long = find_next_long().value_or(0);
  bool takes_long = true, takes_turns = false;
  for (auto next = waiting_.begin();
       next != waiting_.end() && std::ssize(running_) < settings_.max_running;) {
    const auto current = next++;
    auto& [id, state] = *current;
    if ((!state.is_short() && !takes_long) || !has_place_for(state) || !fits_alone(state)) continue;
    takes_turns |= !state.is_short() && id < next_long;
    if (!state.is_short() && takes_turns && id != next_long) continue;
    if (const std::optional<Reservation> reservation = place(state, ledger_)) {
      admit(id, state, *reservation, plan);
      running_.insert(waiting_.extract(current));
    } else if (state.last_to_pass || fits_without_those_after(id, state)) {
      state.last_to_pass = state.last_to_pass.value_or(running_.rbegin()->first);
      if (state.is_short() || fits_without_those_after(*state.last_to_pass, state)) return;
      takes_long = false;
    }
  }
}

void Scheduler::admit(SequenceId id, SequenceState& state, const Reservation& reservation,
                      Plan& plan) {
  const SequenceRequest& request = state.request;
  ledger_.add(reservation);
  state.reservation = reservation;
  state.last_to_pass.reset();
  if (!state.is_short()) last_long_plan_[request.party.tenant] = plan.number;
  pages_.admit(state);
  hold_sketch(state);
  const auto tail = request.prompt.end() - std::min(std::ssize(request.prompt), kMaxBannedLength);
  if (plan.edits.empty() || plan.edits.back() != *request.edits)
    plan.edits.push_back(*request.edits);
  plan.admitted.push_back({id,
                           request.settings,
                           reservation.decoding_rank,
                           std::ssize(plan.edits) - 1,
                           request.forced.empty() ? state.generated : request.forced,
                           {tail, request.prompt.end()},
                           request.plugin,
                           request.most_sketched,
                           state.sketch_pages,
                           request.grammar ? request.grammar->id : 0,
                           reservation.num_state_pages,
                           reservation.num_summary_pages});
  pages_.hold_working_set(id, state, state.always_has_working_set(), plan);
  pages_.add_pages(id, state, request.plugin.supplied_tokens, plan);
  state.stored = state.length = request.plugin.supplied_tokens;
}

// Reserves pages for the slow steps that are due, and evicts if all sequences lack pages. Returns
// true if none lacks any and none was evicted. The oldest sequence is evicted only if it does not
// fit alone, so every sequence finishes eventually.
bool Scheduler::grow_reservations() {
  for (bool evicted = false;; evicted = true) {
    size_t num_lacking = 0;
    for (auto& [id, state] : running_) {
      state.lacks_pages =
          state.slow_step_due &&
          !ledger_.try_grow(state.reservation,
                            ceil_div(state.length + state.num_tail_rows(), kPageTokens));
      num_lacking += size_t{state.lacks_pages};
    }
    if (num_lacking == 0 || num_lacking < running_.size()) return num_lacking == 0 && !evicted;
    restart(std::ranges::min_element(std::next(running_.begin(), running_.size() > 1 ? 1 : 0),
                                     running_.end(), {},
                                     [](const auto& entry) { return entry.second.length; }));
    ++num_evictions_;
  }
}

bool Scheduler::streams() const { return pages_.most_in_use() > pools_.device_pages(); }

// Waiting sequences get rounds even if none runs, because the reports tell when the pools grow.
std::optional<Plan> Scheduler::next_plan() {
  if (running_.empty() && waiting_.empty() && released_.empty() && !pages_.has_news())
    return std::nullopt;
  Plan plan{.number = next_plan_++};
  pages_.take_sealed(plan);
  if (grow_reservations()) {
    share_places(plan);
    admit_waiting(plan);
  }
  plan.released = std::exchange(released_, {});
  plan_drafts(plan);
  build_step(plan);
  save_states(plan);
  pages_.take_freed(plan);
  plan.streams = streams();

  // A sequence without fast steps gains one token a round, and an exact one gains one span. So that
  // they are not starved, other sequences' fast steps get only as long as the last slow step took.
  const auto has_mode = [&](Mode mode) {
    return std::ranges::any_of(
        running_, [&](const auto& entry) { return entry.second.options().mode == mode; });
  };
  const bool is_awaited = (has_mode(Mode::exact) && has_mode(Mode::sfi)) ||
                          std::ranges::any_of(running_, [](const auto& entry) {
                            return !entry.second.takes_fast_steps();
                          });
  plan.run_seconds = is_awaited ? std::min(settings_.latency_target, last_slow_step_seconds_)
                                : settings_.latency_target;
  return plan;
}

Plan Scheduler::bare_plan() {
  last_work_.reset();
  Plan plan{.number = next_plan_++, .released = std::exchange(released_, {})};
  pages_.take_sealed(plan);
  pages_.take_freed(plan);
  return plan;
}

bool Scheduler::record(const GeneratedToken& token) {
  SequenceState& state = running_.at(token.sequence);
  const bool is_new = !token.is_draft && !is_replaying(token.sequence);
  if (token.is_draft) {
    state.drafts.push_back(token.sampled.chosen.token);
  } else {
    state.length = token.position;
    ++state.num_steps;
    if (is_new) state.generated.push_back(token.sampled.chosen.token);
  }
  if (state.drafter && !token.is_draft) {
    state.stored = state.length;
    state.num_accepted += int{!token.slow};
    if (token.slow) state.drafter->observe(state.num_checked, state.num_accepted);
  }
  state.slow_step_due = token.next_is_slow && token.finish == Finish::none;
  if (state.drafter && state.slow_step_due) settle_drafts(state);
  return is_new;
}

void Scheduler::record_times(double slow_step_seconds, double round_seconds,
                             const ColdReads& reads) {
  if (settings_.fixed_speeds) {
    if (last_work_) last_slow_step_seconds_ = cost_.seconds(*last_work_);
    return;
  }
  if (slow_step_seconds > 0) last_slow_step_seconds_ = slow_step_seconds;
  if (!last_work_ || slow_step_seconds <= 0) return;
  cost_.observe(*last_work_, slow_step_seconds, reads, last_checking_);
  if (last_had_chunks_)
    rounds_over_steps_ +=
        (std::min(round_seconds / slow_step_seconds, 4.0) - rounds_over_steps_) / 8;
}

int64_t Scheduler::prefilled_tokens(SequenceId id) const {
  const auto found = running_.find(id);
  const SequenceState& state = found == running_.end() ? waiting_.at(id) : found->second;
  return state.generated.empty() ? state.length : state.request.prompt_end();
}

int64_t Scheduler::cached_tokens(SequenceId id) const {
  const SequenceState& state = running_.at(id);
  return std::max<int64_t>(std::ssize(state.request.prompt) - state.num_prefilled, 0);
}

// Estimates the rest of a prefill, taking each step's fixed cost to be that of the middle chunk.
double Scheduler::prefill_seconds(const SequenceState& state) const {
  if (!state.is_prefilling()) return 0;
  const int64_t middle = state.length + state.rows_left() / 2;
  const Range layers{0, cost_.num_layers()};
  // Most of the pairs lie in the last third.
  const double share = attention_share(state, state.length + state.rows_left() * 2 / 3);
  const double flops = cost_.chunk({state.length, state.rows_left()}, layers, share).flops;
  const double fixed = cost_.fixed_seconds(middle);
  const bool is_cold = pools_.context_pages(middle) > pools_.device_pages();
  const int64_t most_rows =
      settings_.max_chunk_rows * (is_cold ? settings_.streamed_chunk_factor : 1);
  const int64_t num_parts = goes_alone(state, is_anyone_decoding()) ? cost_.most_parts() : 1;
  const double room = static_cast<double>(num_parts) * settings_.latency_target - fixed;
  const double num_steps = std::max(static_cast<double>(ceil_div(state.rows_left(), most_rows)),
                                    cost_.seconds({0, flops}) / std::max(room, fixed));
  Work step = cost_.weights() + cost_.rows(middle, 0);
  step.flops = flops / num_steps;
  return num_steps * cost_.seconds(step) * rounds_over_steps_;
}

std::optional<double> Scheduler::seconds_left(SequenceId id) const {
  constexpr int64_t kUsualAnswer = 256;
  const auto found = running_.find(id);
  if (found == running_.end()) return std::nullopt;
  const SequenceState& state = found->second;
  const double own = prefill_seconds(state);
  double earlier = 0;
  for (auto other = running_.begin(); other != found; ++other) {
    if (!other->second.prefills_with(state))
      earlier += std::min(prefill_seconds(other->second), own);
  }

  const SequenceSettings& settings = state.request.settings;
  const SfiOptions& options = state.options();
  const int64_t length = state.request.prompt_end() + state.num_steps;
  const int64_t num_tokens = std::min<int64_t>(settings.max_tokens - state.num_steps,
                                               settings.ignore_eos ? INT64_MAX : kUsualAnswer);
  const double gap =
      options.mode != Mode::sfi ? 1 : std::min(1.5 * options.min_gap, 1.0 * options.max_gap);
  const double fast = cost_.decoding_seconds(std::min(length, options.working_set_tokens()));
  return own + earlier +
         static_cast<double>(num_tokens) * (fast + (cost_.decoding_seconds(length) - fast) / gap);
}

}  // namespace sfi
