// Runs one round on rank 0: sends the plan, and handles the ranks' tokens and reports.

#include "comm/wire.h"
#include "common/log.h"
#include "coordinator/engine/engine.h"

namespace sfi {

std::vector<Report> Engine::run_round(Plan plan) {
  plan.traces = tracer_.is_on();
  const Clock::time_point start = Clock::now();
  for (const Admission& admission : plan.admitted) {
    Active& active = active_.at(admission.sequence);
    active.admitted_at = active.admitted_at.value_or(start);
  }
  for (const Span& span : plan.spans) {
    if (scheduler_.is_replaying(span.sequence)) continue;
    active_.at(span.sequence).outcome.drafted += span.num_drafts;
    Metrics::add(metrics_.drafted, span.num_drafts);
  }
  broadcast(plan);
  std::vector<Report> reports = hear_ranks(plan, start);
  record_reports(plan, reports, seconds_since(start));
  for (const Span& span : plan.spans) {
    Active& active = active_.at(span.sequence);
    if (!active.decoding && !plan.pauses_at) Metrics::add(metrics_.prefilled, span.num_rows);
    active.decoding = active.outcome.num_generated > 0;
  }
  follow_pools(reports);
  return reports;
}

// No token reaches a client until every rank has said which pages it lost.
std::vector<Report> Engine::hear_ranks(const Plan& plan, Clock::time_point sent_at) {
  std::vector<Report> reports(control_.size());
  std::vector<WorkerMessage> unheard;
  std::set<PageId> lost;  // several members may lose their parts of one page
  std::vector<SequenceId> spoilt;
  for (int num_told = 0, num_reported = 0; num_reported < control_.size();) {
    const ControlMessage received = control_.receive(Mailbox::coordinator);
    auto message = wire::decode<WorkerMessage>(received.bytes);
    if (auto* report = std::get_if<Report>(&message)) {
      expect(report->plan_number == plan.number, "a report of the present round");
      tracer_.add(received.sender, *report, sent_at, Clock::now());
      reports[received.sender] = std::move(*report);
      ++num_reported;
    } else if (const auto* pages = std::get_if<LostPages>(&message)) {
      lost.insert(pages->begin(), pages->end());
      ++num_told;
      if (num_told == control_.size()) spoilt = lose({lost.begin(), lost.end()}, plan);
    } else {
      unheard.push_back(std::move(message));
    }
    if (num_told < control_.size()) continue;
    for (const WorkerMessage& each : std::exchange(unheard, {})) record(each, spoilt);
  }
  return reports;
}

std::vector<SequenceId> Engine::lose(const LostPages& pages, const Plan& plan) {
  if (pages.empty()) return {};
  std::vector<SequenceId> spoilt = scheduler_.lose(pages, plan);
  Metrics::add(metrics_.recomputed, std::ssize(spoilt));
  // A plan may make room with the pages of a state that it restores, which is no fault of a disk.
  const auto was_freed = [&](PageId id) {
    return std::ranges::count(plan.freed, id, &Page::id) > 0;
  };
  if (!spoilt.empty() && !std::ranges::all_of(pages, was_freed)) {
    log_warning(
        "{} page(s) of KV were damaged or could not be stored: {} sequence(s) compute them again",
        pages.size(), spoilt.size());
  }
  return spoilt;
}

void Engine::record(const WorkerMessage& message, const std::vector<SequenceId>& spoilt) {
  const auto record_all = [&](const auto* entries) {
    if (entries == nullptr) return;
    for (const auto& entry : *entries) {
      if (!std::ranges::binary_search(spoilt, entry.sequence)) record(entry);
    }
  };
  record_all(std::get_if<std::vector<PromptScore>>(&message));
  record_all(std::get_if<std::vector<Observation>>(&message));
  record_all(std::get_if<std::vector<GeneratedToken>>(&message));
}

void Engine::record(const GeneratedToken& token) {
  const bool is_new = scheduler_.record(token);
  Active& active = active_.at(token.sequence);
  if (!is_new || active.ended) return;  // a draft, a replay, or a token from after the stop
  Outcome& outcome = active.outcome;
  const Clock::time_point now = Clock::now();
  const bool is_first = outcome.num_generated == 0;
  if (is_first) {
    active.first_token_at = now;
    outcome.cached_tokens = scheduler_.cached_tokens(token.sequence);
    outcome.sparse_tokens = scheduler_.sparse_tokens(token.sequence);
    Metrics::add(metrics_.cached, outcome.cached_tokens);
    outcome.prefill_seconds = seconds_between(*active.admitted_at, now);
    if (!active.prompt_scores.empty())
      tell(active,
           [&] { active.listener->on_prompt_scores(std::exchange(active.prompt_scores, {})); });
    if (active.ended) return;
  }
  if (token.finish == Finish::dead_end)
    log_warning("an answer is cut short: its grammar cannot go on, or is too slow to match");
  if (!active.wants_tokens || token.finish == Finish::dead_end) {
    outcome.ending = Ending::length;
    active.ended = true;
    return;
  }
  ++outcome.num_generated;
  (token.slow ? metrics_.slow_steps : metrics_.fast_steps).Increment();
  (is_first ? metrics_.first_token : metrics_.between_tokens)
      .Observe(seconds_between(std::exchange(active.last_token_at, now), now));
  outcome.decode_seconds = seconds_between(active.first_token_at, now);
  ++(token.slow ? outcome.slow_steps : outcome.fast_steps);
  outcome.copied_tokens += int{!token.slow && scheduler_.has_copied_drafts(token.sequence)};
  outcome.approximated_tokens += int{token.approximated};
  bool goes_on = false;
  tell(active, [&] { goes_on = active.listener->on_token(token); });
  if (active.ended || (goes_on && token.finish == Finish::none)) return;
  outcome.ending = goes_on && token.finish == Finish::length ? Ending::length : Ending::stop;
  active.ended = true;
}

void Engine::record(const PromptScore& score) {
  Active& active = active_.at(score.sequence);
  active.prompt_scores.resize(active.prompt_tokens - 1);
  active.prompt_scores.at(score.position - 1) = score.scored;
}

void Engine::record(const Observation& observation) {
  Active& active = active_.at(observation.sequence);
  if (!active.ended) tell(active, [&] { active.listener->on_observation(observation); });
}

void Engine::record_reports(const Plan& plan, const std::vector<Report>& reports, double seconds) {
  ColdReads reads;
  BlockCounts blocks;
  for (const Report& report : reports) {
    blocks += report.blocks;
    reads.add_rank(report.reads);
    Metrics::add(metrics_.group_bytes, report.group_bytes);
    if (report.num_fast_rows > 0)
      scheduler_.record_fast_time(report.fast_seconds / static_cast<double>(report.num_fast_rows));
    for (const auto& [sequence, traffic] : report.traffic) {
      Active& active = active_.at(sequence);
      if (active.decoding) active.outcome.traffic += traffic;
      Metrics::add(metrics_.ring_bytes, traffic.ring_bytes);
      Metrics::add(metrics_.gather_bytes, traffic.gather_bytes);
    }
  }
  Metrics::add(metrics_.host_bytes, reads.host_bytes);
  Metrics::add(metrics_.disk_bytes, reads.disk_bytes);
  for (const Span& span : plan.spans) {
    Active& active = active_.at(span.sequence);
    if (active.decoding) active.outcome.disk_bytes += reads.disk_bytes / std::ssize(plan.spans);
  }
  if (plan.is_sparse) {
    active_.at(plan.spans.front().sequence).outcome.blocks += blocks;
    scheduler_.record_blocks(plan, blocks);
  }
  // The shortest time is the best estimate, since it includes the least waiting for other ranks.
  const auto quickest = std::ranges::min_element(reports, {}, &Report::slow_step_seconds);
  scheduler_.record_times(quickest->slow_step_seconds, seconds, reads);
}

// A stored page is a hit only if every member that holds a part of it has found that part.
void Engine::add_stored(const std::vector<Report>& reports) {
  std::map<PageId, std::vector<const StoredPage*>> parts;
  for (const Report& report : reports) {
    for (const StoredPage& part : report.stored) parts[part.page.id].push_back(&part);
  }
  std::vector<StoredPage> pages;
  LostPages incomplete;
  for (const auto& [id, found] : parts) {
    pages.push_back(*found.front());
    const auto name_of = [](const StoredPage* part) { return part->name.name; };
    if (std::ranges::count(found, pages.back().name.name, name_of) < mesh_.split().head_parts)
      incomplete.push_back(id);
  }
  scheduler_.add_stored(std::move(pages));
  scheduler_.lose(incomplete, {});
}

void Engine::follow_pools(const std::vector<Report>& reports) {
  int64_t num_pages = INT64_MAX;
  has_unwritten_ = false;
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const Report& report = reports[rank];
    ranks_[rank] = {report.num_pages, report.capacity};
    num_pages = std::min(num_pages, pool_pages(report.capacity));
    has_unwritten_ |= report.num_unwritten > 0;
  }
  add_stored(reports);
  for (const auto& [id, pages_needed] : scheduler_.resize_pools(num_pages)) {
    Active& active = active_.at(id);
    if (std::exchange(active.ended, true)) continue;
    active.outcome.ending = Ending::failed;
    active.outcome.error =
        pages_needed
            ? fmt::format(
                  "the disk that holds the KV is full or failing: the request needs {} on each "
                  "rank, and there is room for {}. Free some space, or choose another --kv-dir",
                  format_bytes(*pages_needed * settings_.page_bytes),
                  format_bytes(num_pages * settings_.page_bytes))
            : "the disk that holds the KV keeps losing pages: choose another --kv-dir";
    log_warning("{}", active.outcome.error);
  }
}

}  // namespace sfi
