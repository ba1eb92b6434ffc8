#include "worker/worker.h"

#include <algorithm>

#include "comm/wire.h"

namespace sfi {

Worker::Worker(const WorkerParts& parts)
    : device_(parts.device),
      control_(parts.control),
      group_(parts.links.group),
      rank_(parts.links.ring.rank()),
      vocabulary_(parts.vocabulary),
      plugin_(parts.plugin),
      send_([this](const WorkerMessage& message) {
        control_.send(0, Mailbox::coordinator, wire::encode(message));
      }),
      send_once_([this](const WorkerMessage& message) {
        if (group_.share().head_part() == 0) send_(message);
      }),
      forward_(device_, group_, parts.config, parts.weights, parts.vocabulary.size()),
      store_(device_, PageLayout(parts.config), parts.store),
      stored_(store_.load(rank_, parts.links.ring.size())),
      timeline_(device_, parts.links.ring),
      slow_step_({device_, parts.links.ring, group_, forward_, store_, timeline_}, send_,
                 send_once_),
      fast_step_(device_, group_, forward_, store_.pool()),
      states_(device_, parts.links.ring, store_, parts.config) {}

void Worker::run() {
  for (int64_t number = 0;; ++number) {
    const auto plan = wire::decode<Plan>(control_.receive(Mailbox::worker).bytes);
    expect(plan.number == number, "plans in order");
    if (plan.last) {
      let_go(plan);
      store_.flush();
      return;
    }
    send_(run_round(plan));
  }
}

Report Worker::run_round(const Plan& plan) {
  Report report{
      .plan_number = plan.number, .stored = std::exchange(stored_, {}), .began_at = Clock::now()};
  timeline_.is_recording = plan.traces;
  const int64_t sent_before = group_.sent_bytes();
  let_go(plan);
  run_chores(plan, report);
  take_in(plan);

  const Pulse::Scope step = control_.pulse().watch_step();
  for (const SavedState& saved : plan.restored)
    states_.restore(saved, sequences_.at(saved.sequence));
  const Clock::time_point start = Clock::now();
  place_pages(plan);
  if (plan.spans.empty()) {
    send_(store_.take_lost());
  } else {
    run_slow_step(plan, report);
    report.slow_step_seconds = seconds_since(start);
  }
  for (const SavedState& saved : plan.saved) states_.save(saved, sequences_.at(saved.sequence));
  run_fast_steps(plan.run_seconds, report);

  report.group_bytes = group_.sent_bytes() - sent_before;
  report.num_pages = store_.num_pages();
  report.capacity = store_.capacity();
  report.num_unwritten = store_.num_unwritten();
  report.reads = store_.take_reads();
  report.events = timeline_.take_events();
  report.ended_at = Clock::now();
  return report;
}

void Worker::let_go(const Plan& plan) {
  for (const StoredPage& sealed : plan.sealed) {
    if (sealed.page.owner == rank_) store_.seal(sealed);
  }
  for (const auto& [page, is_held] : plan.holds) {
    if (page.owner == rank_) is_held ? store_.hold(page.id) : store_.release(page.id);
  }
  for (const SequenceId id : plan.released) release(id);
  for (const Page& page : plan.freed) {
    if (page.owner == rank_) store_.remove(page.id);
  }
}

void Worker::release(SequenceId id) {
  Sequence& sequence = sequences_.at(id);
  constexpr int64_t kMostKeptBytes = 8 * kMiB;  // an unusual budget must not hold memory for good
  if (sequence.support && sequence.support->selection.span().size_bytes() <= kMostKeptBytes &&
      sequence.support->positions.span().size_bytes() <= kMostKeptBytes)
    spare_tables_.push_back(std::move(*sequence.support));
  set_working_pages(sequence, 0);
  states_.give_back_pages(sequence);
  for (const int64_t offset : sequence.summary_page_offsets) store_.give_back_working_page(offset);
  sequences_.erase(id);
}

void Worker::set_working_pages(Sequence& sequence, int32_t count) {
  for (const int64_t offset : sequence.working_page_offsets) store_.give_back_working_page(offset);
  sequence.working_page_offsets.resize(count);
  for (int64_t& offset : sequence.working_page_offsets) offset = store_.take_working_page();
}

void Worker::run_chores(const Plan& plan, Report& report) try {
  grammars_.apply(plan.grammars);
  for (const Erasure& erasure : plan.erasures) report.num_erased += store_.erase(erasure);
  if (!plan.task.empty()) report.task_result = plugin_->run_task(plan.task, store_);
  if (plan.asks_of_grammar) report.is_reading_grammar = grammars_.is_reading();
} catch (const InputError& error) {
  report.error = error.what();
}

void Worker::take_in(const Plan& plan) {
  std::vector<SharedEdits> edits;
  edits.reserve(plan.edits.size());
  for (const std::vector<LogitEdit>& list : plan.edits)
    edits.push_back(std::make_shared<std::vector<LogitEdit>>(list));
  for (const Admission& admission : plan.admitted) {
    Sequence& sequence = sequences_.try_emplace(admission.sequence, admission).first->second;
    const bool decodes = admission.decoding_rank == rank_;
    for (const int64_t id : admission.sketch_pages) {
      sequence.sketch_pages.push_back(sketch_pages_.hold(id, decodes));
      sequence.sketch_page_offsets.push_back(sequence.sketch_pages.back()->offset);
    }
    sequence.summary_page_offsets.resize(admission.num_summary_pages);
    for (int64_t& offset : sequence.summary_page_offsets) offset = store_.take_working_page();
    if (!group_.sharers().holds(admission.decoding_rank)) continue;
    sequence.decoder.emplace(admission, edits.at(admission.edits_index), vocabulary_,
                             admission.grammar == 0 ? nullptr : &grammars_.at(admission.grammar),
                             group_);
    if (admission.plugin.observer != 0) {
      sequence.observer = plugin_->make_observer(
          admission, group_, decodes ? send_once_ : [](const WorkerMessage&) {});
    }
    if (!decodes) continue;
    if (spare_tables_.empty()) spare_tables_.emplace_back(device_);
    sequence.support = std::move(spare_tables_.back());
    spare_tables_.pop_back();
    states_.take_pages(sequence);
  }
  for (const auto& [id, count] : plan.working_pages) {
    Sequence& sequence = sequences_.at(id);
    sequence.working_set = WorkingSet();
    if (sequence.is_decoded_here()) set_working_pages(sequence, count);
  }
  for (const NewPage& added : plan.pages) add_page(added);
}

void Worker::add_page(const NewPage& added) {
  Sequence& sequence = sequences_.at(added.sequence);
  const Page& page = added.page;
  sequence.table.append(page);
  sequence.page_offsets.emplace_back();
  if (page.owner != rank_ || added.is_in_pool) return;
  store_.add(page);
  if (page.first_position >= sequence.admission.plugin.supplied_tokens) return;
  store_.open({&page.id, 1});
  plugin_->fill_page(store_.pool(), *store_.offset(page.id), page.first_position);
  store_.close(page.id, true);
}

std::vector<Page> Worker::own_pages(SequenceId id, int32_t first, int32_t end) const {
  const PageTable& table = sequences_.at(id).table;
  std::vector<Page> pages;
  if (first >= end) return pages;
  std::ranges::copy_if(table.pages().first(table.find(end - 1) + 1).subspan(table.find(first)),
                       std::back_inserter(pages),
                       [&](const Page& page) { return page.owner == rank_; });
  return pages;
}

void Worker::place_pages(const Plan& plan) {
  std::vector<PageId> written;
  std::vector<Page> read;
  for (const Span& span : plan.spans) {
    for (const Page& page : own_pages(span.sequence, span.first_unstored, span.end_position()))
      written.push_back(page.id);
    std::ranges::copy_if(own_pages(span.sequence, 0, span.end_position()), std::back_inserter(read),
                         [&](const Page& page) { return !store_.offset(page.id); });
  }
  store_.open(written);
  if (forward_.config().num_layers(Mixer::full) == 0) {
    for (const PageId id : written) states_.clear_page(store_.offset(id).value());
  }
  std::ranges::sort(read, {}, &Page::first_position);
  std::vector<PageId> ids(read.size());
  std::ranges::transform(read, ids.begin(), &Page::id);
  store_.warm_up(ids);
  // With no sequences, this round exists only to continue the disk writes, so it may wait.
  store_.write_behind(sequences_.empty());
  // A plug-in fills its pages all at once. Write them out now, as a prefill would have by its end.
  for (const Admission& admission : plan.admitted) {
    if (admission.plugin.supplied_tokens > 0) store_.write_all();
  }
}

int64_t Worker::count_pairs(const Plan& plan) const {
  int64_t count = 0;
  for (const Span& span : plan.spans) {
    for (const Page& page : own_pages(span.sequence, 0, span.end_position())) {
      // Rows from here on see the whole page.
      const int32_t full =
          std::clamp(page.first_position + kPageTokens, span.first_position, span.end_position());
      count += int64_t{span.end_position() - full} * kPageTokens;
      for (int32_t row = std::max(span.first_position, page.first_position); row < full; ++row)
        count += row - page.first_position + 1;
    }
  }
  const int num_layers = forward_.config().num_layers();
  return count * plan.layers(num_layers).count / num_layers;
}

void Worker::run_slow_step(const Plan& plan, Report& report) {
  // Drop the approximate KV that drafting made. This step recomputes it with full attention, and
  // the second cut below then drops the rows of rejected drafts.
  for (const Span& span : plan.spans)
    sequences_.at(span.sequence).working_set.cut_at(span.first_position);
  const bool has_chunk = std::ranges::any_of(plan.spans, [](const Span& span) {
    return span.num_tail_rows == 0 || span.num_rows > 1 + span.num_drafts;
  });
  timeline_.run(
      has_chunk ? Phase::prefill : Phase::slow_step,
      [&] { slow_step_.run(plan, sequences_, report); }, plan.traces ? count_pairs(plan) : 0);
  device_.synchronize();
  for (const Span& span : plan.spans) {
    Sequence& sequence = sequences_.at(span.sequence);
    if (sequence.decoder) sequence.working_set.cut_at(sequence.decoder->next_position());
    for (const Page& page : own_pages(span.sequence, span.first_unstored, span.end_position()))
      store_.close(page.id,
                   !plan.pauses_at && page.first_position + kPageTokens <= span.end_position());
  }
}

void Worker::run_fast_steps(double seconds, Report& report) {
  const Clock::time_point start = Clock::now();
  do {
    std::vector<Sequence*> batch;
    for (auto& [id, sequence] : sequences_) {
      if (sequence.decoder && sequence.decoder->takes_fast_step()) batch.push_back(&sequence);
    }
    if (batch.empty()) return;
    std::ranges::stable_sort(batch, {}, &Sequence::decoding_rank);
    std::vector<FastStep::Result> results;
    timeline_.run(Phase::fast_step, [&] { results = fast_step_.run(batch); });
    std::vector<GeneratedToken> tokens;
    for (size_t i = 0; i < batch.size(); ++i) {
      Sequence& sequence = *batch[i];
      const GeneratedToken token =
          sequence.decoder->take_fast(results[i].sampled, sequence.working_set.is_approximate());
      if (sequence.is_decoded_here()) tokens.push_back(token);
      if (!sequence.observer || token.is_draft) continue;
      sequence.observer->on_logits(token.position,
                                   [&] { return forward_.read_logits(results[i].index); });
    }
    if (!tokens.empty()) send_once_(tokens);
    if (group_.member() == 0) report.num_fast_rows += std::ssize(batch);
    report.fast_seconds = seconds_since(start);
  } while (group_.leader_says(seconds_since(start) < seconds));
}

}  // namespace sfi
