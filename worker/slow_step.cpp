#include "worker/slow_step.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "worker/support_probe.h"

namespace sfi {
namespace {

// If no row samples or scores, all that the last layer has to give is its KV.
int num_attending_layers(const Plan& plan, const ModelConfig& config) {
  const bool has_output = std::ranges::any_of(
      plan.spans, [](const Span& span) { return span.num_tail_rows > 0 || span.scores; });
  return config.num_layers() - (has_output ? 0 : 1);
}

}  // namespace

class SlowStep::Run {
 public:
  Run(SlowStep& step, const Plan& plan, Sequences& sequences, const Events& events)
      : step_(step),
        events_(events),
        config_(step.forward_.config()),
        rank_(step.communicator_.rank()),
        layout_(plan, sequences, config_, rank_, step.communicator_.size(),
                step.device_.can_overlap() && !plan.streams),
        traffic_(plan.spans.size()),
        streams_(plan.streams),
        num_attending_(num_attending_layers(plan, config_)) {
    const int64_t layer_bytes = std::max<int64_t>(layout_.evidence_size * sizeof(float), 1);
    layers_per_pass_ = static_cast<int>(
        std::clamp<int64_t>(step.device_.tuning().evidence_bytes_per_pass / layer_bytes, 1,
                            streams_ ? 1 : config_.num_layers()));
    for (size_t i = 0; i < layout_.spans.size(); ++i) {
      const SpanLayout& span = layout_.spans[i];
      traffic_[i].sequence = span.span->sequence;
      const bool picks = span.writes_evidence && span.sequence->decoding_rank() == rank_;
      selected_.add(picks ? step.pool_.layout().num_lists() * span.sequence->options().budget : 0);
    }
    upload();
    for (const SpanLayout* span : layout_.sampling) {
      if (span->span->trusts_drafts && span->span->num_drafts > 0)
        probes_.emplace_back(step.device_, config_.heads, *span);
    }
  }

  void store_fast_rows() {
    for (size_t i = 0; i < traffic_.size(); ++i) {
      const Span& span = *layout_.spans[i].span;
      if (span.first_unstored == span.first_position) continue;
      step_.timeline_.run(Phase::gather, [&] {
        traffic_[i].traffic += step_.gather_.store(*layout_.spans[i].sequence, span.first_unstored,
                                                   span.first_position);
      });
    }
  }

  void run_layers() {
    step_.forward_.embed();
    Traffic shared;
    for (int first = 0; first < config_.num_layers(); first += layers_per_pass_) {
      const int count = std::min(layers_per_pass_, config_.num_layers() - first);
      const Traffic before = step_.communicator_.traffic();
      for (int i = 0; i < count; ++i) run_layer(first + i, i * layout_.evidence_size);
      shared += step_.communicator_.traffic() - before;
      for (int index = 0; index < std::ssize(traffic_); ++index) {
        if (layout_.spans[index].writes_evidence)
          step_.timeline_.run(Phase::selector, [&] { select(index, first, count); });
      }
      if (streams_) refresh({0, std::ssize(traffic_)}, {first, count});
    }
    for (size_t i = 0; i < traffic_.size(); ++i) {
      traffic_[i].traffic.ring_bytes +=
          shared.ring_bytes * layout_.spans[i].span->num_rows / layout_.rows.total();
    }
  }

  void score() {
    for (const ScoredRun& run : layout_.scored) {
      std::vector<PromptScore> scores;
      for (const Sampled& scored : step_.forward_.score(run.first_row, run.rows)) {
        scores.push_back({run.sequence, run.rows[scores.size()].position + 1, scored});
      }
      events_.on_scores(std::move(scores));
    }
  }

  void sample() {
    step_.forward_.sample();
    const std::vector<Sampled> sampled = step_.forward_.read_samples();
    for (const SupportProbe& probe : probes_) events_.on_observation(probe.result());
    std::span<const Sampled> rest = sampled;
    for (const SpanLayout* span : layout_.sampling) {
      if (span->sequence->admission.settings.observed == Observed::logits) {
        for (int32_t i = 0; i <= span->span->num_drafts; ++i) {
          events_.on_observation(
              {span->span->sequence, span->span->end_position() - span->span->num_drafts + i,
               step_.forward_.read_logits(std::ssize(sampled) - std::ssize(rest) + i)});
        }
      }
      events_.on_sampled(*span->sequence, *span->span, rest.first(1 + span->span->num_drafts));
      rest = rest.subspan(1 + span->span->num_drafts);
    }
  }

  // A step that streams has gathered each layer while it was staged, for all its spans at once.
  void refresh_working_sets() {
    for (int64_t index = 0; index < std::ssize(traffic_) && !streams_; ++index)
      refresh({index, 1}, {0, config_.num_layers()});
  }

  void tell_histograms() {
    for (const SpanLayout* span : layout_.sampling) {
      std::vector<float> shares = span->sequence->histogram.take();
      if (shares.empty()) continue;
      events_.on_support(
          {span->span->sequence, span->sequence->decoder->next_position(), std::move(shares)});
    }
  }

  const std::vector<SequenceTraffic>& traffic() const { return traffic_; }

 private:
  void upload() {
    step_.forward_.prepare(layout_.input);
    step_.local_kv_offsets_.assign(layout_.local_kv_offsets);
    step_.travelling_kv_offsets_.assign(layout_.travelling_kv_offsets);
    step_.travelling_kv_moves_.assign(layout_.travelling_kv_moves);
    step_.evidence_.resize(layers_per_pass_ * layout_.evidence_size);
    step_.selected_.resize(selected_.total());
    step_.gathered_.resize(layout_.gathered.total());
    step_.partials_.resize(layout_.rows.total() * partial_size(config_.heads));
    const int64_t batch_blocks = step_.stream_.batch_blocks();
    const int64_t block_size = step_.pool_.layout().block_size();
    for (size_t part = 0; part < layout_.parts.size(); ++part) {
      if (part == step_.tables_.size()) step_.tables_.emplace_back(step_.device_);
      step_.tables_[part].upload(layout_.parts[part], batch_blocks, block_size);
    }
    step_.shared_tables_.upload(layout_.shared, batch_blocks, block_size);
  }

  void run_layer(int layer, int64_t evidence_offset) {
    Forward& forward = step_.forward_;
    const KvRows pages = step_.pool_.layer(layer);
    const DeviceSpan<float> gathered = step_.gathered_.span();
    const DeviceSpan<float> own_queries = layout_.gathered.of(gathered, rank_);
    const KvRows travelling_kv = KvRows::packed(gathered.as<Bf16>(), config_.heads.kv_row_size());

    forward.project(layer);
    forward.rotate(layer, 0, own_queries, pages, step_.local_kv_offsets_.span());
    forward.rotate(layer, std::ssize(layout_.local_kv_offsets), own_queries, travelling_kv,
                   step_.travelling_kv_offsets_.span());
    if (layer >= num_attending_) {
      in_ring([&] { step_.communicator_.all_gather(gathered, layout_.travelling_kv); });
      store(travelling_kv, pages);
      return;
    }
    const float scale = config_.layers[layer].attention.scale;
    attend_over_ring(travelling_kv, pages, scale, step_.evidence_.span().subspan(evidence_offset));
    for (SupportProbe& probe : probes_)
      probe.add_layer(gathered, pages, scale, step_.partials_.span());
    forward.finish_layer(
        layer, layout_.rows.times(partial_size(config_.heads)).of(step_.partials_.span(), rank_));
  }

  void store(const KvRows& travelling_kv, const KvRows& pages) {
    if (layout_.travelling_kv_moves.empty()) return;
    step_.device_.copy_kv(
        {config_.heads.kv_row_size(), travelling_kv, pages, step_.travelling_kv_moves_.span()});
  }

  void in_ring(const std::function<void()>& enqueue) {
    if (step_.communicator_.size() > 1) step_.timeline_.run(Phase::ring, enqueue);
  }

  void attend_over_ring(const KvRows& travelling_kv, const KvRows& pages, float scale,
                        DeviceSpan<float> evidence) {
    const DeviceSpan<float> gathered = step_.gathered_.span();
    const DeviceSpan<float> partials = step_.partials_.span();
    if (layout_.is_relayed()) {
      step_.relay_.run({config_.heads, layout_, gathered, partials,
                        [&] { store(travelling_kv, pages); },
                        [&](int owner) { attend(owner, pages, scale, evidence); }});
      return;
    }
    in_ring([&] { step_.communicator_.all_gather(gathered, layout_.gathered); });
    store(travelling_kv, pages);
    attend(0, pages, scale, evidence);
    in_ring([&] { step_.communicator_.merge_partials(config_.heads, partials, layout_.rows); });
  }

  void attend(size_t part, const KvRows& pages, float scale, DeviceSpan<float> evidence) {
    const auto call = [&](AttentionArgs args, DeviceSpan<const Bf16> kv, bool merges) {
      if (args.groups.empty()) return;
      args.heads = config_.heads;
      args.queries = step_.gathered_.span();
      args.kv = kv;
      args.partials = step_.partials_.span();
      args.merge = merges;
      args.evidence = evidence;
      args.scale = scale;
      step_.timeline_.run(Phase::attention, [&] { step_.device_.attend(args); });
    };
    const StepTables& own = step_.tables_[part];
    call(own.in_pool(), pages.data, false);
    if (layout_.is_relayed()) return;
    call(step_.shared_tables_.in_pool(), pages.data, true);
    for (int64_t batch = 0; batch < step_.stream_.batches_per_layer(); ++batch) {
      DeviceSpan<const Bf16> staged;
      step_.timeline_.run(Phase::streaming, [&] { staged = step_.stream_.next_batch(); });
      call(own.in_batch(batch), staged, true);
      call(step_.shared_tables_.in_batch(batch), staged, true);
    }
  }

  // Empty but on the span's decoding rank.
  DeviceSpan<RankedCandidate> selected(int64_t index, const Range& layers) const {
    const DeviceSpan<RankedCandidate> all =
        selected_.of(step_.selected_.span(), static_cast<int>(index));
    const Range part = layers.times(all.size() / config_.num_layers());
    return all.subspan(part.first, part.count);
  }

  DeviceSpan<const AttentionPage> pages_of(const SpanLayout& span) const {
    return step_.tables_.front().pages().subspan(span.first_page, span.num_pages);
  }

  std::vector<int32_t> read_positions(DeviceSpan<const RankedCandidate> selection) const {
    std::vector<int32_t> positions(selection.size());
    std::ranges::transform(download(step_.device_, selection), positions.begin(), position_of);
    return positions;
  }

  // Returns the selection of those layers: empty on other ranks, or if it needs no scores.
  DeviceSpan<const RankedCandidate> finish_selection(int64_t index, const Range& layers) {
    const Span& span = *layout_.spans[index].span;
    Sequence& sequence = *layout_.spans[index].sequence;
    const SfiOptions& options = sequence.options();
    const DeviceSpan<const RankedCandidate> best = selected(index, layers);
    if (!sequence.selection || (best.empty() && !span.keeps_selection)) return {};
    const int64_t layer_size = int64_t{config_.heads.num_kv_heads} * options.budget;
    const Range part = layers.times(layer_size);
    const DeviceSpan<RankedCandidate> selection =
        sequence.selection->resize(config_.num_layers() * layer_size)
            .subspan(part.first, part.count);
    if (span.keeps_selection) return selection;
    if (sequence.admission.settings.support_bins.count > 0)
      sequence.histogram.add(download(step_.device_, best), options.budget);
    step_.device_.finish_selection({.follow = options.follow,
                                    .follow_decay = options.follow_decay,
                                    .memory = sequence.has_selected ? options.memory : 0,
                                    .recency = options.recency,
                                    .recent = options.recent,
                                    .budget = options.budget,
                                    .end_candidate = Candidates(options, span.support_length()).end,
                                    .best = best,
                                    .selection = selection});
    sequence.has_selected |= layers.end() == config_.num_layers();
    if (sequence.admission.settings.observed == Observed::selection) {
      const std::vector<int32_t> positions = read_positions(selection);
      events_.on_observation(
          {span.sequence, span.first_position, {positions.begin(), positions.end()}});
    }
    return selection;
  }

  void refresh(const Range& spans, const Range& layers) {
    Timeline& timeline = step_.timeline_;
    const bool is_whole = step_.device_.tuning().gathers_whole_supports &&
                          step_.communicator_.size() == 1 && !streams_;
    bool has_noted = false;
    for (int64_t index = spans.first; index < spans.end(); ++index) {
      const SpanLayout& span = layout_.spans[index];
      if (!span.span->refreshes) continue;
      has_noted = !is_whole;
      DeviceSpan<const RankedCandidate> selection;
      timeline.run(Phase::selector, [&] { selection = finish_selection(index, layers); });
      timeline.run(Phase::gather, [&] {
        if (is_whole) {
          step_.gather_.refresh_whole(*span.sequence, *span.span, pages_of(span), selection);
        } else {
          traffic_[index].traffic += step_.gather_.add_refresh(*span.sequence, *span.span, layers,
                                                               read_positions(selection));
        }
      });
    }
    if (has_noted) timeline.run(Phase::gather, [&] { step_.gather_.carry_out(); });
  }

  void select(int index, int first_layer, int num_layers) {
    const SpanLayout& span = layout_.spans[index];
    const SfiOptions& options = span.sequence->options();
    const Candidates candidates(options, span.span->support_length());
    const SelectorArgs args{
        .options = options.selector,
        .evidence = step_.evidence_.span().subspan(span.evidence_offset),
        .layer_stride = layout_.evidence_size,
        .num_layers = num_layers,
        .num_kv_heads = config_.heads.num_kv_heads,
        .num_rows = span.span->num_selecting_rows() * config_.heads.group_size(),
        .pages = pages_of(span),
        .first_candidate = candidates.first,
        .end_candidate = candidates.end,
        .budget = options.budget};
    const Traffic before = step_.communicator_.traffic();
    step_.selection_.run(args, span.sequence->decoding_rank(),
                         selected(index, {first_layer, num_layers}));
    traffic_[index].traffic += step_.communicator_.traffic() - before;
  }

  SlowStep& step_;
  const Events& events_;
  const ModelConfig& config_;
  int rank_;
  StepLayout layout_;
  std::vector<SequenceTraffic> traffic_;
  bool streams_;
  int num_attending_;  // layers
  int layers_per_pass_;
  std::deque<SupportProbe> probes_;
  Blocks selected_;  // by span; empty but on its decoding rank
};

// Sets the sequences' page offsets, and starts to read the pages that are cold.
void SlowStep::locate_pages(const Plan& plan, Sequences& sequences, int num_layers) {
  std::unordered_map<PageId, std::vector<int64_t*>> cold;
  std::vector<PageId> ids;
  for (const Span& span : plan.spans) {
    Sequence& sequence = sequences.at(span.sequence);
    const std::span<const Page> pages = sequence.table.pages();
    // Rejected drafts may have left a page past the end.
    for (size_t i = 0; i < pages.size() && pages[i].first_position < span.end_position(); ++i) {
      if (pages[i].owner != communicator_.rank()) continue;
      if (const std::optional<int64_t> offset = store_.offset(pages[i].id)) {
        sequence.page_offsets[i] = *offset;
        continue;
      }
      if (!cold.contains(pages[i].id)) ids.push_back(pages[i].id);
      cold[pages[i].id].push_back(&sequence.page_offsets[i]);
    }
  }
  expect(plan.streams || ids.empty(), "no cold page in a step that does not stream");
  ids = stream_.start(ids, num_layers, std::ranges::any_of(plan.spans, &Span::refreshes));
  for (int64_t index = 0; index < std::ssize(ids); ++index) {
    for (int64_t* offset : cold.at(ids[index])) *offset = offset_of_streamed(index);
  }
}

std::vector<SequenceTraffic> SlowStep::run(const Plan& plan, Sequences& sequences,
                                           const Events& events) {
  locate_pages(plan, sequences, num_attending_layers(plan, forward_.config()));
  Run run(*this, plan, sequences, events);
  run.store_fast_rows();
  run.run_layers();
  events.on_pages_read();
  run.score();
  run.sample();
  run.refresh_working_sets();
  run.tell_histograms();
  return run.traffic();
}

}  // namespace sfi
