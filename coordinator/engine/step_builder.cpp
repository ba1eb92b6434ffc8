// The scheduler's choice of rows for one slow step.
#include <functional>
#include <set>

#include "coordinator/engine/scheduler.h"
#include "worker/slow/step_layout.h"

namespace sfi {

class Scheduler::StepBuilder {
 public:
  StepBuilder(Scheduler& scheduler, Plan& plan)
      : scheduler_(scheduler), settings_(scheduler.settings_), cost_(scheduler.cost_), plan_(plan) {
    std::set<const SharedPage*> frontiers;
    for (const auto& [id, state] : scheduler.running_) {
      if (state.paused) frontiers.insert(scheduler.pages_.frontier(state));
    }
    const bool others_decode = scheduler.is_anyone_decoding();
    for (auto& [id, state] : scheduler.running_) {
      if (!scheduler.catch_up(id, state, plan)) continue;
      const SharedPage* frontier = scheduler.pages_.frontier(state);
      if (!state.paused && frontier != nullptr && !frontiers.insert(frontier).second)
        continue;  // another sequence is filling the same shared page
      if (state.chunk_rows_left() > 0) {
        (scheduler.goes_alone(state, others_decode) ? lone_ : chunks_)
            .push_back({id, state.length, state.chunk_rows_left()});
      } else if (state.is_prefilling() || (state.slow_step_due && !state.lacks_pages)) {
        tails_.push_back(id);
      }
    }
  }

  // Adds the tails that are due, and then the prefill chunks. The tails that have waited longest
  // come first, in case the evidence of all of them does not fit.
  void add_shared_rows() {
    std::ranges::stable_sort(tails_, {}, [&](SequenceId id) { return state_of(id).last_plan; });
    for (const SequenceId id : tails_) {
      if (try_take_tail(state_of(id))) add_span(id, 0, state_of(id).num_tail_rows());
    }
    size_chunks(chunks_, cost_,
                {settings_.latency_target - cost_.seconds(work_), scheduler_.most_chunk_rows()});
    for (const Chunk& chunk : chunks_) {
      if (chunk.num_rows > 0)
        add_chunk(chunk.sequence, fit_rows(state_of(chunk.sequence), chunk.num_rows), true);
    }
  }

  bool has_lone_chunk() const { return !lone_.empty(); }
  void add_lone_chunk(bool oldest) {
    constexpr int64_t kMostPaused = 4;  // each keeps its hidden rows on the device
    const auto is_paused = [&](const Chunk& chunk) {
      return state_of(chunk.sequence).paused.has_value();
    };
    if (std::ranges::count_if(lone_, is_paused) >= kMostPaused)
      std::erase_if(lone_, std::not_fn(is_paused));
    const SequenceId id = (oldest ? lone_.front() : nearest_to_its_end(lone_, cost_)).sequence;
    SequenceState& state = state_of(id);
    const Range rows{state.length, state.paused ? state.paused->num_rows : new_lone_rows(state)};
    const Range layers = scheduler_.next_layers(state, rows.count);
    plan_.is_sparse = state.is_sparse_now();
    plan_.first_layer = static_cast<int32_t>(layers.first);
    if (layers.end() < cost_.num_layers()) {
      plan_.pauses_at = layers.end();
      scheduler_.pause_chunk(state, rows.count, *plan_.pauses_at);
      list_span(id, rows.count, 0);
    } else {
      scheduler_.end_pause(state);
      add_chunk(id, rows.count, layers.first == 0);
    }
    if (plan_.is_sparse || layers.count < cost_.num_layers())
      own_work_ = cost_.chunk(rows, layers, attention_share(state, rows.first));
  }

  Work work() const {
    return own_work_.value_or(cost_.without_unchosen(work_, std::ssize(plan_.tokens)));
  }
  const Checking& checking() const { return checking_; }

 private:
  SequenceState& state_of(SequenceId id) { return scheduler_.running_.at(id); }

  // Shortens a chunk so that it has room, and ends where it must.
  int64_t fit_rows(const SequenceState& state, int64_t num_rows) const {
    return scheduler_.pages_.rows_to_fill(
        state, std::min({num_rows, rows_with_room(state), state.rows_of_one_kind(),
                         scheduler_.next_save(state) - state.length}));
  }

  // A chunk that will pause leaves half of the spare pages to the requests that arrive meanwhile.
  int64_t new_lone_rows(const SequenceState& state) {
    const int64_t wanted = scheduler_.lone_chunk_rows(state);
    if (scheduler_.next_layers(state, fit_rows(state, wanted)).end() < cost_.num_layers())
      spare_pages_ /= 2;
    return fit_rows(state, wanted);
  }

  void add_chunk(SequenceId id, int64_t num_rows, bool may_have_tail) {
    SequenceState& state = state_of(id);
    const int32_t first = state.length;
    const int64_t rows_to_save = scheduler_.next_save(state) - first;
    // Other ranks' scores must reach rank 0 before the first token does.
    const bool with_tail = may_have_tail && num_rows == state.chunk_rows_left() &&
                           num_rows < rows_to_save && state.rows_left() <= rows_with_room(state) &&
                           !state.scores_prompt() && try_take_tail(state);
    add_span(id, num_rows, with_tail ? state.num_tail_rows() : 0);
    // A sequence that arrived during a pause may want a save that the chunk has passed.
    if (num_rows >= rows_to_save && state.length % kPageTokens == 0 &&
        state.length / kPageTokens <= std::ssize(state.request.names.pages))
      plan_.saved.push_back({id, state.length});
    if (state.reservation.stays_in_device) return;
    const int64_t written =
        scheduler_.pools_.context_pages(state.length - first / kPageTokens * kPageTokens);
    spare_pages_ -= std::max<int64_t>(written - state.reservation.num_written_pages, 0);
  }

  // The pages that a step writes must all be in device memory.
  int64_t rows_with_room(const SequenceState& state) const {
    if (settings_.cold_pages == 0 || state.reservation.stays_in_device) return INT64_MAX;
    const int64_t num_pages =
        (state.reservation.num_written_pages + spare_pages_) * settings_.num_ranks;
    return num_pages * kPageTokens - state.length % kPageTokens;
  }

  // Returns whether the step has room for this tail's drafts and evidence, and if so counts them.
  // The first tail with drafts, and the first with evidence, are exempt from those limits.
  bool try_take_tail(SequenceState& state) {
    if (state.request.starts_with_others && state.is_prefilling() &&
        !(chunks_.empty() && lone_.empty()))
      return false;
    const int64_t num_drafts = std::ssize(state.drafts);
    if (checking_.num_drafts > 0 &&
        checking_.num_drafts + num_drafts > settings_.max_checked_drafts)
      return false;
    if (state.refreshes() && !state.keeps_selection()) {
      const int64_t length =
          std::max<int64_t>(state.request.prompt_end(), state.length + 1 + num_drafts);
      const int64_t num_rows = num_drafts > 0 ? 2 : state.num_tail_rows();
      const int64_t bytes =
          evidence_size(settings_.heads, num_rows, scheduler_.pools_.context_pages(length)) *
          int64_t{sizeof(float)};
      if (evidence_bytes_ > 0 && evidence_bytes_ + bytes > settings_.max_evidence_bytes)
        return false;
      evidence_bytes_ += bytes;
      const Work refresh = cost_.refresh(length, state.options().working_set_tokens());
      work_ = work_ + refresh;
      checking_.refresh_bytes += refresh.bytes;
    }
    ++checking_.num_sequences;
    checking_.num_drafts += num_drafts;
    checking_.flops += cost_.rows(state.length + 1, num_drafts).flops;
    return true;
  }

  // How much of its context no earlier span of this step reads for it. Only tails share a pass.
  double unread_share(const SequenceState& state, const Span& span) {
    int64_t num_shared = 0;
    for (const Span& earlier : plan_.spans) {
      if (span.num_chunk_rows() == 0 && earlier.num_tail_rows > 0)
        num_shared = std::max(num_shared, state.tokens_shared_with(state_of(earlier.sequence)));
    }
    return 1 - static_cast<double>(std::min<int64_t>(num_shared, state.length)) /
                   std::max(state.length, 1);
  }

  // Puts the span, its tokens and its pages in the plan, and leaves the sequence where it is.
  Span list_span(SequenceId id, int64_t num_chunk_rows, int32_t num_tail_rows) {
    SequenceState& state = state_of(id);
    const auto num_drafts = static_cast<int32_t>(state.drafts.size());
    Span span{.sequence = id,
              .first_unstored = state.stored,
              .first_position = state.length,
              .num_rows = static_cast<int32_t>(num_chunk_rows + num_tail_rows),
              .num_tail_rows = num_tail_rows,
              .num_drafts = num_drafts,
              .num_doubtful = num_drafts > 0 && !state.drafter->is_always_right() ? num_drafts : 0,
              .drafts_wanted = state.drafts_wanted,
              .refreshes = num_tail_rows > 0 && state.refreshes(),
              .keeps_selection = state.keeps_selection(),
              .scores = state.scores_prompt()};
    if (state.is_prefilling()) {
      const auto rest = std::span(state.request.prompt).subspan(state.length);
      plan_.tokens.insert(plan_.tokens.end(), rest.begin(), rest.begin() + span.num_rows);
      if (num_tail_rows == 0) span.next_token = rest[span.num_rows];
    } else {
      plan_.tokens.push_back(state.generated.at(state.num_steps - 1));
      std::ranges::copy(std::exchange(state.drafts, {}), std::back_inserter(plan_.tokens));
    }
    scheduler_.pages_.add_pages(id, state, span.end_position(), plan_);
    work_ = work_ + cost_.rows(state.length, span.num_rows).reading(unread_share(state, span));
    plan_.spans.push_back(span);
    return span;
  }

  void add_span(SequenceId id, int64_t num_chunk_rows, int32_t num_tail_rows) {
    const Span span = list_span(id, num_chunk_rows, num_tail_rows);
    SequenceState& state = state_of(id);
    scheduler_.pages_.note_written(state, span.end_position());
    if (state.generated.empty()) state.num_prefilled += span.num_rows;
    state.length = span.end_position();
    state.stored = std::max(state.stored, state.length);
    if (span.refreshes && !span.keeps_selection &&
        Candidates(state.options(), span.support_length()).need_scores())
      state.selected_at = span.support_length();
    state.slow_step_due = false;
    state.num_checked = span.num_drafts;
    state.num_accepted = 0;
    state.last_plan = plan_.number;
  }

  Scheduler& scheduler_;
  const SchedulerSettings& settings_;
  const StepCost& cost_;
  Plan& plan_;
  std::vector<SequenceId> tails_;
  std::vector<Chunk> chunks_, lone_;
  Work work_ = cost_.weights();
  std::optional<Work> own_work_;  // in its place, for a chunk that is sparse or lacks some layers
  int64_t evidence_bytes_ = 0;
  Checking checking_;
  int64_t spare_pages_ = scheduler_.ledger_.spare_device_pages();
};

// Lone chunks' steps alternate with steps for all other sequences.
void Scheduler::build_step(Plan& plan) {
  StepBuilder step(*this, plan);
  if (last_was_alone_ || !step.has_lone_chunk()) step.add_shared_rows();
  last_was_alone_ = plan.spans.empty() && step.has_lone_chunk();
  num_steps_alone_ += int{last_was_alone_};
  if (last_was_alone_) step.add_lone_chunk(num_steps_alone_ % 2 == 0);
  last_work_ = plan.spans.empty() ? std::nullopt : std::optional(step.work());
  last_had_chunks_ =
      std::ranges::any_of(plan.spans, [](const Span& span) { return span.num_chunk_rows() > 0; });
  last_checking_ = last_had_chunks_ ? Checking{} : step.checking();
}

}  // namespace sfi
