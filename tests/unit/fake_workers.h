#pragma once

#include <map>
#include <set>

#include "coordinator/engine/scheduler.h"
#include "tests/support/checks.h"
#include "tests/support/random_values.h"

namespace sfi::test {

// Plays the workers, without a model, and checks each plan against what it knows.
class FakeWorkers {
 public:
  explicit FakeWorkers(const SchedulerSettings& settings, uint64_t seed = 0)
      : scheduler(settings),
        random(seed),
        settings_(settings),
        held_(settings.num_ranks),
        planned_pages_(settings.pool_pages) {}

  // Returns false if there was nothing to do.
  bool round() {
    const std::optional<Plan> next = scheduler.next_plan();
    if (!next) return false;
    plan = *next;
    let_go();
    take_in();
    check_device_room();
    lose_pages();
    run_slow_step();
    for (auto& [id, state] : running_) {
      for (int i = random.between(1, 4); i > 0 && state.fast; --i) emit(id, state, false);
    }
    for (const SequenceId id : std::exchange(ended_, {})) scheduler.remove(id);
    for (const Failure& failure : scheduler.resize_pools(pool_pages)) {
      failed.insert(failure.sequence);
      scheduler.remove(failure.sequence);
    }
    planned_pages_ = std::min(pool_pages, settings_.pool_pages);
    return true;
  }

  void add_sharing(SequenceId id, SequenceRequest request, std::string_view salt = "") {
    request.names = PageNames::of(request.prompt, salt);
    settings_.fit_sparse_rows(request);
    prompts[id] = request.prompt;
    scheduler.add(id, std::move(request));
  }

  bool holds_nothing() const { return std::ranges::count(held_, 0) == std::ssize(held_); }

  Scheduler scheduler;
  Random random;
  int64_t pool_pages = INT64_MAX;  // as the next report gives it
  double chance_of_loss = 0;       // in a round
  double bytes_per_second = 30e9, flops = 200e9;
  Plan plan;  // the last, and how long its slow step took
  double step_seconds = 0;
  std::set<SequenceId> finished, failed;
  std::map<SequenceId, std::vector<Token>> prompts;  // of those that share pages
  int64_t num_prefilled = 0, num_sparse = 0, num_spoilt = 0, num_pauses = 0;

 private:
  struct State {
    Admission admission;
    PageTable table;

    int32_t stored = 0, length = 0, generated = 0, num_working_pages = 0;
    int32_t next_layer = 0, num_paused = 0;
    Token last_token = 0;
    bool fast = false;
    bool is_spoilt = false;
  };

  void let_go() {
    for (const StoredPage& sealed : plan.sealed) {
      const std::vector<Token>& tokens = contents_.at(sealed.page.id);
      EXPECT_EQ(tokens.size(), kPageTokens);
      EXPECT_FALSE(wrong_.contains(sealed.page.id));
      EXPECT_EQ(by_name_.try_emplace(sealed.name.name, tokens).first->second, tokens);
    }
    for (const auto& [page, is_held] : plan.holds) {
      EXPECT_TRUE(contents_.contains(page.id));
      EXPECT_TRUE(is_held ? idle_.erase(page.id) == 1 : idle_.insert(page.id).second);
    }
    for (const SequenceId id : plan.released) {
      const State state = running_.extract(id).mapped();
      held_[state.admission.decoding_rank] -= state.num_working_pages;
      for (int64_t& count : held_) count -= state.admission.num_summary_pages;
    }
    for (const Page& page : plan.freed) {
      EXPECT_EQ(contents_.erase(page.id), 1);
      wrong_.erase(page.id);
      --held_[page.owner];
    }
    EXPECT_THAT(wrong_, testing::IsEmpty());
  }

  void take_in() {
    for (const Admission& admission : plan.admitted) {
      EXPECT_FALSE(running_.contains(admission.sequence));
      running_[admission.sequence].admission = admission;
      for (int64_t& count : held_) count += admission.num_summary_pages;
    }
    for (const auto& [id, count] : plan.working_pages) {
      State& state = running_.at(id);
      held_[state.admission.decoding_rank] += count - std::exchange(state.num_working_pages, count);
      EXPECT_LE(std::ranges::max(held_), planned_pages_);
    }
    for (const NewPage& added : plan.pages)
      EXPECT_EQ(contents_.contains(added.page.id), added.is_in_pool);
    for (const NewPage& added : plan.pages) {
      State& state = running_.at(added.sequence);
      state.table.append(added.page);
      EXPECT_FALSE(idle_.contains(added.page.id));
      if (added.page.first_position < state.admission.plugin.supplied_tokens)
        state.stored = state.length += kPageTokens;
      if (added.is_in_pool) continue;
      EXPECT_TRUE(used_ids_.insert(added.page.id).second);
      contents_[added.page.id];
      ++held_[added.page.owner];
    }
    EXPECT_LE(std::ranges::max(held_), planned_pages_);
  }

  // For what a step writes, and for all that it reads unless it streams.
  void check_device_room() const {
    std::vector<std::set<PageId>> needed(settings_.num_ranks);
    for (const Span& span : plan.spans) {
      for (const Page& page : running_.at(span.sequence).table.pages()) {
        if (!plan.streams || page.first_position + kPageTokens > span.first_unstored)
          needed[page.owner].insert(page.id);
      }
    }
    for (int rank = 0; rank < settings_.num_ranks; ++rank) {
      int64_t count = std::ssize(needed[rank]);
      for (const auto& [id, state] : running_)
        count += (state.admission.decoding_rank == rank ? state.num_working_pages : 0) +
                 state.admission.num_summary_pages;
      EXPECT_LE(count, settings_.pools().device_pages());
    }
  }

  // The sequences that have the page must start again, and all that they write is wrong.
  void lose_pages() {
    if (contents_.empty() || !random.chance(chance_of_loss)) return;
    const PageId lost =
        std::next(contents_.begin(), random.between(0, std::ssize(contents_) - 1))->first;
    wrong_.insert(lost);
    const std::vector<SequenceId> spoilt = scheduler.lose({lost}, plan);
    for (auto& [id, state] : running_) {
      state.is_spoilt = std::ranges::count(spoilt, id) > 0;
      const bool has_page = std::ranges::count(state.table.pages(), lost, &Page::id) > 0;
      // One that follows another's prefill has pages that are not in its table yet.
      EXPECT_TRUE(state.is_spoilt == has_page || (state.is_spoilt && state.generated == 0));
    }
    for (const Span& span : plan.spans) {
      const State& state = running_.at(span.sequence);
      if (!state.is_spoilt) continue;
      for (const Page& page : state.table.pages().subspan(span.first_position / kPageTokens))
        wrong_.insert(page.id);
    }

    num_spoilt += std::ssize(spoilt);
  }

  // A page takes each of a prompt's tokens once and in order, and the last row sees that very
  // prompt.
  void write_prompt(const Span& span, const State& state, std::span<const Token> tokens) {
    const std::span<const Page> pages = state.table.pages();
    for (int32_t i = 0; i < span.num_rows; ++i) {
      std::vector<Token>& page = contents_.at(pages[(span.first_position + i) / kPageTokens].id);
      ASSERT_EQ(page.size(), (span.first_position + i) % kPageTokens);
      page.push_back(tokens[i]);
    }
    num_prefilled += span.num_rows;
    if (plan.is_sparse) {
      EXPECT_TRUE(span.first_position % kPageTokens == 0 && span.num_rows % kPageTokens == 0);
      num_sparse += span.num_rows;
      for (const Page& page : pages.subspan(span.first_position / kPageTokens))
        sparse_.insert(page.id);
    }
    if (span.num_tail_rows == 0 || !prompts.contains(span.sequence)) return;
    std::vector<Token> seen;
    for (const Page& page : pages) {
      std::ranges::copy(contents_.at(page.id), std::back_inserter(seen));
      EXPECT_TRUE(state.admission.settings.options.sparse_prefill || !sparse_.contains(page.id));
    }
    EXPECT_TRUE(seen == prompts.at(span.sequence));
  }

  void run_slow_step() {
    const StepCost cost(settings_.cost);
    Work work = cost.weights();
    int64_t num_rows = 0;
    int64_t num_chunk_rows = 0;
    for (const Span& span : plan.spans) {
      run_span(span, std::span(plan.tokens).subspan(num_rows, span.num_rows));
      work = work + cost.rows(span.first_position, span.num_rows);
      num_rows += span.num_rows;
      num_chunk_rows += span.num_chunk_rows();
    }
    EXPECT_EQ(num_rows, std::ssize(plan.tokens));
    EXPECT_LE(num_chunk_rows, settings_.max_chunk_rows * settings_.streamed_chunk_factor);
    if (plan.first_layer > 0 || plan.pauses_at) {
      EXPECT_EQ(plan.spans.size(), 1);
      work =
          cost.chunk({plan.spans.at(0).first_position, num_rows}, plan.layers(cost.num_layers()));
    }
    step_seconds = work.bytes / bytes_per_second + work.flops / flops;
    scheduler.record_times(step_seconds, step_seconds);
  }

  void run_span(const Span& span, std::span<const Token> tokens) {
    State& state = running_.at(span.sequence);
    EXPECT_FALSE(state.fast);
    EXPECT_TRUE(state.generated == 0 || tokens[0] == state.last_token);
    EXPECT_EQ(plan.first_layer, std::exchange(state.next_layer, plan.pauses_at.value_or(0)));
    EXPECT_TRUE(plan.first_layer == 0 || span.num_rows == state.num_paused);
    if (plan.pauses_at) {
      state.num_paused = span.num_rows;
      ++num_pauses;
      return;
    }
    if (state.generated == 0) {
      write_prompt(span, state, tokens);
      if (prompts.contains(span.sequence))
        state.stored = state.length = span.first_position;  // it may skip
    }
    // Only a dense answer's pages may be sealed, so only those get their tokens.
    if (state.generated > 0 && state.admission.settings.options.mode == Mode::dense)
      contents_.at(state.table.pages()[span.first_position / kPageTokens].id).push_back(tokens[0]);
    EXPECT_EQ(span.first_unstored, state.stored);
    EXPECT_EQ(span.first_position, state.length);
    EXPECT_EQ(state.table.end_position(), round_up(span.end_position(), kPageTokens));
    EXPECT_EQ(state.table.most_pages_on_a_rank(),
              ceil_div(std::ssize(state.table.pages()), settings_.num_ranks));
    state.stored = state.length = span.end_position();
    if (span.num_tail_rows == 0) return;
    emit(span.sequence, state, true);
    EXPECT_TRUE(span.refreshes || !state.fast);
  }

  // Each sequence counts 1, 2, 3, and the client must hear each number once.
  void emit(SequenceId id, State& state, bool slow) {
    if (state.is_spoilt) {
      state.fast = false;
      return;
    }
    const SequenceSettings& settings = state.admission.settings;
    const std::vector<Token>& replayed = state.admission.replayed;
    state.last_token =
        state.generated < std::ssize(replayed) ? replayed[state.generated] : state.generated + 1;
    GeneratedToken token{
        .sequence = id,
        .position = state.length + (slow ? 0 : 1),
        .sampled = {{state.last_token}},
        .slow = slow,
        .next_is_slow = settings.options.mode == Mode::dense || random.chance(0.2) ||
                        state.length + 2 - state.stored >= settings.options.max_gap};
    if (!slow) ++state.length;
    if (++state.generated == settings.max_tokens) {
      token.finish = Finish::length;
      ended_.push_back(id);
      finished.insert(id);
    }
    state.fast = token.finish == Finish::none && !token.next_is_slow;
    if (scheduler.record(token)) {
      EXPECT_EQ(state.last_token, ++num_heard_[id]);
    }
    EXPECT_GE(num_heard_[id], state.generated);
  }

  SchedulerSettings settings_;
  std::map<SequenceId, State> running_;
  std::map<SequenceId, int32_t> num_heard_;
  std::vector<int64_t> held_;
  int64_t planned_pages_;
  std::map<PageId, std::vector<Token>> contents_;  // of the pages in the pools
  std::set<PageId> used_ids_;
  std::set<PageId> wrong_, idle_, sparse_;
  std::map<Digest, std::vector<Token>> by_name_;
  std::vector<SequenceId> ended_;
};

}  // namespace sfi::test
