#include "worker/slow/slow_step.h"

#include <algorithm>
#include <unordered_map>

namespace sfi {

namespace {

// Those of `layers` that have pages, as the pages number them.
Range paged_among(const ModelConfig& config, const Range& layers) {
  const int first = config.count_before(static_cast<int>(layers.first), Mixer::full);
  return {first, config.count_before(static_cast<int>(layers.end()), Mixer::full) - first};
}

}  // namespace

void SlowStep::run(const Plan& plan, Sequences& sequences, Report& report) {
  const ModelConfig& config = parts_.forward.config();
  // If no row samples or scores, only the KV of the last layer is needed.
  const bool skips_last = !plan.pauses_at && config.layers.back().mixer == Mixer::full &&
                          std::ranges::none_of(plan.spans, [](const Span& span) {
                            return span.num_tail_rows > 0 || span.scores;
                          });
  Range layers = plan.layers(config.num_layers());
  layers.count -= int{skips_last};

  locate_pages(plan, sequences, paged_among(config, layers));
  StepLayout layout(
      plan, sequences, config,
      {parts_.communicator.rank(), parts_.communicator.size(), parts_.group.sharers()},
      parts_.device.can_overlap() && !plan.streams && !plan.is_sparse);
  parts_.forward.prepare(layout.input);
  attention_.prepare(layout, plan.is_sparse);
  states_.prepare(layout);

  parts_.forward.embed();
  if (layers.first > 0) paused_.resume(plan.spans.front().sequence, parts_.forward.hidden());
  run_layers(layout, layers, plan.streams);
  if (skips_last) {
    const Traffic before = parts_.communicator.traffic();
    attention_.project(config.num_layers() - 1);
    attention_.store_kv(config.num_layers() - 1);
    layout.layer_traffic += parts_.communicator.traffic() - before;
  }
  send_(parts_.store.take_lost());
  report.blocks = attention_.finish(!plan.pauses_at);

  if (plan.pauses_at) {
    paused_.pause(plan.spans.front().sequence, parts_.forward.hidden(), sequences);
  } else {
    score_prompts(layout);
    sample(layout);
    states_.keep_accepted();
    if (!plan.streams) refresh_.gather({0, config.num_layers(Mixer::full)});
    send_histograms(layout);
  }
  report.traffic = layout.traffic();
}

// A step that refreshes has all the layers.
void SlowStep::run_layers(StepLayout& layout, const Range& layers, bool streams) {
  const ModelConfig& config = parts_.forward.config();
  const int num_paged = config.num_layers(Mixer::full);
  const int layers_at_once = refresh_.prepare(layout, streams);
  refresh_.store_fast_rows();
  Range pass;  // the paged layers since the Selector last ran
  for (auto layer = static_cast<int>(layers.first); layer < layers.end(); ++layer) {
    run_layer(layout, layer, refresh_.evidence(pass.count));
    if (config.layers[layer].mixer != Mixer::full) continue;
    if (++pass.count < layers_at_once && pass.end() < num_paged) continue;
    refresh_.select(pass);
    if (streams) refresh_.gather(pass);  // while the layer is still staged
    pass = {pass.end(), 0};
  }
}

// Sets the sequences' page offsets, and starts to read the pages that are cold. A sparse step reads
// only those that it chooses, layer by layer.
void SlowStep::locate_pages(const Plan& plan, Sequences& sequences, const Range& paged_layers) {
  std::unordered_map<PageId, std::vector<int64_t*>> cold;
  std::vector<PageId> ids;
  for (const Span& span : plan.spans) {
    Sequence& sequence = sequences.at(span.sequence);
    const std::span<const Page> pages = sequence.table.pages();
    // Rejected drafts may have left a page past the end.
    for (size_t i = 0; i < pages.size() && pages[i].first_position < span.end_position(); ++i) {
      if (pages[i].owner != parts_.communicator.rank()) continue;
      if (const std::optional<int64_t> offset = parts_.store.offset(pages[i].id)) {
        sequence.page_offsets[i] = *offset;
        continue;
      }
      if (!cold.contains(pages[i].id)) ids.push_back(pages[i].id);
      cold[pages[i].id].push_back(&sequence.page_offsets[i]);
    }
  }
  expect(plan.streams || ids.empty(), "no cold page in a step that does not stream");
  if (!plan.is_sparse)
    ids = stream_.start(ids, paged_layers, std::ranges::any_of(plan.spans, &Span::refreshes));
  for (int64_t index = 0; index < std::ssize(ids); ++index) {
    for (int64_t* offset : cold.at(ids[index])) *offset = offset_of_streamed(index);
  }
}

void SlowStep::run_layer(StepLayout& layout, int layer, DeviceSpan<float> evidence) {
  const ModelConfig& config = parts_.forward.config();
  const Traffic before = parts_.communicator.traffic();
  if (config.layers[layer].mixer == Mixer::full) {
    attention_.project(layer);
    const AttendedLayer attended = attention_.attend(layer, evidence);
    for (const SpanLayout* span : layout.sampling) {
      if (span->sequence->observer) span->sequence->observer->on_layer(*span, attended);
    }
    const Blocks partials = layout.rows.times(partial_size(config.heads));
    parts_.forward.finish_layer(layer, partials.of(attended.partials, parts_.communicator.rank()));
  } else {
    parts_.forward.finish_layer(layer, states_.mix(layer));
  }
  layout.layer_traffic += parts_.communicator.traffic() - before;
}

void SlowStep::score_prompts(const StepLayout& layout) {
  for (const ScoredRun& run : layout.scored) {
    std::vector<PromptScore> scores;
    for (const Sampled& scored : parts_.forward.score(run.first_row, run.rows))
      scores.push_back({run.sequence, run.rows[scores.size()].position + 1, scored});
    if (run.is_own) send_once_(std::move(scores));
  }
}

void SlowStep::sample(const StepLayout& layout) {
  parts_.forward.sample();
  const std::vector<Sampled> sampled = parts_.forward.read_samples();
  int64_t first = 0;
  for (const SpanLayout* each : layout.sampling) {
    const Span& span = *each->span;
    Sequence& sequence = *each->sequence;
    for (int32_t i = 0; sequence.observer && i <= span.num_drafts; ++i) {
      sequence.observer->on_logits(span.end_position() - span.num_drafts + i,
                                   [&] { return parts_.forward.read_logits(first + i); });
    }
    const std::vector<GeneratedToken> tokens =
        sequence.decoder->take_slow(span, each->drafts, std::span(sampled).subspan(first));
    if (sequence.is_decoded_here()) send_once_(tokens);
    first += 1 + span.num_drafts;
  }
}

void SlowStep::send_histograms(const StepLayout& layout) {
  for (const SpanLayout* span : layout.sampling) {
    Sequence& sequence = *span->sequence;
    Observation shares{span->span->sequence, sequence.decoder->next_position(),
                       sequence.histogram.take(parts_.group)};
    if (!shares.values.empty() && sequence.is_decoded_here())
      send_once_(std::vector{std::move(shares)});
  }
}

}  // namespace sfi
