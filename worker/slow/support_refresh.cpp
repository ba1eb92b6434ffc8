#include "worker/slow/support_refresh.h"

namespace sfi {

int SupportRefresh::prepare(StepLayout& layout, bool streams) {
  layout_ = &layout;
  best_by_span_ = {};
  for (const SpanLayout& span : layout.spans) {
    const bool picks =
        span.writes_evidence && span.sequence->decoding_rank() == parts_.communicator.rank();
    best_by_span_.add(
        picks ? parts_.store.pool().layout().num_lists() * span.sequence->options().budget : 0);
  }
  best_.resize(best_by_span_.total());
  const int num_layers = layers_per_pass(parts_.communicator.tuning(), layout.evidence_size,
                                         streams ? 1 : num_layers_);
  evidence_.resize(num_layers * layout.evidence_size);
  return num_layers;
}

void SupportRefresh::store_fast_rows() {
  for (SpanLayout& layout : layout_->spans) {
    const Span& span = *layout.span;
    if (span.first_unstored >= span.first_position) continue;
    parts_.timeline.run(Phase::gather, [&] {
      layout.traffic += gather_.store(*layout.sequence, span.first_unstored, span.first_position);
    });
  }
}

DeviceSpan<RankedCandidate> SupportRefresh::best_of(const SpanLayout& span,
                                                    const Range& layers) const {
  const DeviceSpan<RankedCandidate> all =
      best_by_span_.of(best_.span(), static_cast<int>(&span - layout_->spans.data()));
  const Range part = layers.times(all.size() / num_layers_);
  return all.subspan(part.first, part.count);
}

// Exclusivity compares all of a layer's KV heads, which may lie on several members.
void SupportRefresh::score(const ScoreArgs& args, int64_t most_pages) {
  const SelectorArgs& selector = args.selector;
  const Share& share = parts_.group.share();
  const int num_parts = share.split.head_parts;
  if (num_parts == 1 || selector.options.exclusivity == 0 ||
      num_parts * selector.num_kv_heads < kExclusivityMinHeads) {
    parts_.device.score_candidates(args);
    return;
  }
  const int64_t size = selector.num_layers * most_pages * kPageTokens;
  const DeviceSpan<float> sums = head_sums_.resize(parts_.group.size() * size);
  parts_.device.sum_heads({selector, args.all_sums, sums.subspan(share.member * size, size)});
  parts_.group.all_gather(sums);
  parts_.device.score_apart(
      {selector, sums.subspan((share.member - share.head_part()) * size, num_parts * size),
       num_parts, args.best});
}

// Each rank scores its own pages, with three exchanges whose sizes do not depend on the context's
// length. Only the decoding rank gets `selected`: [lists][budget], in order of position.
void SupportRefresh::run_selector(const SelectorArgs& args, const Sequence& sequence,
                                  DeviceSpan<RankedCandidate> selected) {
  const int decoding_rank = sequence.decoding_rank();
  const int rank = parts_.communicator.rank();
  const Blocks lists = Blocks::equal(parts_.communicator.size(), args.num_lists());

  const Blocks lines = lists.times(args.num_rows);
  const DeviceSpan<float> lse = lse_.resize(lines.total());
  parts_.device.sum_logits({args, lines.of(lse, rank)});
  parts_.communicator.all_gather(lse, lines);

  const DeviceSpan<SelectorSums> sums = sums_.resize(lists.total());
  parts_.device.weigh_candidates({args, lse, lists.of(sums, rank)});
  parts_.communicator.all_gather(sums, lists);

  const Blocks candidates = lists.times(args.budget);
  const DeviceSpan<RankedCandidate> best = all_best_.resize(candidates.total());
  score({args, sums, candidates.of(best, rank)}, sequence.table.most_pages_on_a_rank());
  parts_.communicator.collect(best, candidates, decoding_rank);

  if (rank == decoding_rank)
    parts_.device.pick_candidates({best, args.num_lists(), args.budget, selected});
}

void SupportRefresh::select(const Range& layers) {
  for (SpanLayout& span : layout_->spans) {
    if (!span.writes_evidence) continue;
    const SfiOptions& options = span.sequence->options();
    const Candidates candidates(options, span.span->support_length());
    const SelectorArgs args{
        .options = options.selector,
        .evidence = evidence_.span().subspan(span.evidence_offset),
        .layer_stride = layout_->evidence_size,
        .num_layers = static_cast<int>(layers.count),
        .num_kv_heads = config_.heads.num_kv_heads,
        .num_rows = span.span->num_selecting_rows() * config_.heads.group_size(),
        .pages = attention_.pages_of(span),
        .first_candidate = candidates.first,
        .end_candidate = candidates.end,
        .budget = options.budget};
    const Traffic before = parts_.communicator.traffic();
    parts_.timeline.run(Phase::selector,
                        [&] { run_selector(args, *span.sequence, best_of(span, layers)); });
    span.traffic += parts_.communicator.traffic() - before;
  }
}

// Applies `follow`, `memory` and `recency` to the best candidates. The result is empty on other
// ranks than the decoding one, and when the budget keeps all candidates or none.
DeviceSpan<const RankedCandidate> SupportRefresh::finish_selection(const SpanLayout& span,
                                                                   const Range& layers) {
  Sequence& sequence = *span.sequence;
  const SfiOptions& options = sequence.options();
  const DeviceSpan<const RankedCandidate> best = best_of(span, layers);
  if (!sequence.support || (best.empty() && !span.span->keeps_selection)) return {};
  const int64_t layer_size = int64_t{config_.heads.num_kv_heads} * options.budget;
  const Range part = layers.times(layer_size);
  const DeviceSpan<RankedCandidate> selection =
      sequence.support->selection.resize(num_layers_ * layer_size).subspan(part.first, part.count);
  if (span.span->keeps_selection) return selection;
  if (sequence.admission.settings.support_bins.count > 0)
    sequence.histogram.add(download(parts_.device, best), options.budget);
  parts_.device.finish_selection(
      {.follow = options.follow,
       .follow_decay = options.follow_decay,
       .memory = sequence.has_selected ? options.memory : 0,
       .recency = options.recency,
       .recent = options.recent,
       .budget = options.budget,
       .end_candidate = Candidates(options, span.span->support_length()).end,
       .best = best,
       .selection = selection});
  sequence.has_selected |= layers.end() == num_layers_;
  return selection;
}

void SupportRefresh::gather(const Range& layers) {
  std::vector<Gather::Refresh> refreshes;
  for (SpanLayout& span : layout_->spans) {
    if (!span.span->refreshes) continue;
    parts_.timeline.run(Phase::selector, [&] {
      refreshes.push_back(
          {span.sequence, span.span, finish_selection(span, layers), &span.traffic});
    });
  }
  if (refreshes.empty()) return;
  parts_.timeline.run(Phase::gather, [&] {
    gather_.refresh(refreshes, layers);
    for (const Gather::Refresh& each : refreshes)
      *each.traffic += sketcher_.extend(*each.sequence, each.span->support_length(), layers);
  });
}

}  // namespace sfi
