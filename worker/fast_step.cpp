#include "worker/fast_step.h"

namespace sfi {

// Padding repeats the last sequence, so it writes the very same KV to the same slot.
std::vector<const Sequence*> FastStep::add_rows(std::span<Sequence* const> sequences,
                                                Forward::Input& input) const {
  const bool are_own = sequences.front()->is_decoded_here();
  if (are_own) {
    input.first_own_row = std::ssize(input.tokens);
    for (Sequence* sequence : sequences) sequence->working_set.append();
  }
  std::vector<const Sequence*> rows;
  for (int64_t row = 0; row < device_.batch_bucket(std::ssize(sequences)); ++row) {
    Sequence* sequence = sequences[std::min<size_t>(row, sequences.size() - 1)];
    rows.push_back(sequence);
    input.tokens.push_back(sequence->decoder->next_token());
    if (are_own) input.positions.push_back(sequence->decoder->next_position());
    sequence->decoder->add_fast_sample(input);
  }
  return rows;
}

AttentionArgs FastStep::prepare_attention(std::span<const Sequence* const> rows) {
  const HeadShape& heads = forward_.config().heads;
  AttentionTables tables;
  std::vector<int64_t> kv_offsets;
  for (int32_t row = 0; row < std::ssize(rows); ++row) {
    const int32_t slot = rows[row]->working_set.size() - 1;
    kv_offsets.push_back(rows[row]->working_row(pool_.layout(), 0, slot));
    const size_t first_page = tables.pages.size();
    rows[row]->add_working_pages(slot + 1, tables.pages);
    tables.rows.push_back({row * heads.query_size(), row, slot});
    tables.close_group(first_page);
  }
  kv_offsets_.assign(kv_offsets);
  AttentionArgs attention = tables_.upload(tables);
  attention.bounds.group_pages = INT32_MAX;  // so one CUDA graph serves any working set size
  attention.heads = heads;
  attention.queries = queries_.resize(std::ssize(rows) * heads.query_size());
  attention.partials = partials_.resize(std::ssize(rows) * partial_size(heads));
  return attention;
}

// Drafts leave a DeltaNet state as it was, and go on from a copy of it.
void FastStep::prepare_states(std::span<const Sequence* const> rows) {
  const ModelConfig& config = forward_.config();
  if (!config.has_state()) return;
  std::vector<WindowAttention::Run> windows;
  std::vector<DeltaRuns::Run> runs(rows.size());
  for (int32_t row = 0, first = 0; row < std::ssize(rows); ++row) {
    const Sequence& sequence = *rows[row];
    const Decoder& decoder = sequence.decoder.value();
    windows.push_back({&sequence, decoder.next_position(), 1});
    if (row > first && rows[first] == &sequence) {
      ++runs[first].rows.num_repeats;
      continue;
    }
    const std::span<const int64_t> state = sequence.delta_page_offsets;
    const std::span<const int64_t> copy = sequence.draft_page_offsets;
    runs[first = row] = {
        {row, 1}, decoder.has_drafted() ? copy : state, copy.empty() ? state : copy};
  }
  config.window > 0 ? windows_.prepare(windows) : delta_.prepare(runs);
  delta_outputs_.resize(std::ssize(rows) * config.delta.output_size());
}

DeviceSpan<float> FastStep::mix(int layer, AttentionArgs attention) {
  const LayerSpec& spec = forward_.config().layers[layer];
  const Rows projected = forward_.project(layer);
  if (projected.count == 0) return {};
  if (spec.mixer == Mixer::delta) {
    delta_.mix(layer, projected, delta_outputs_.span());
    return delta_outputs_.span();
  }
  if (spec.mixer == Mixer::window) {
    windows_.attend(layer, projected, attention.partials);
    return attention.partials;
  }
  const int place = forward_.config().place_of(layer);
  forward_.rotate(layer, 0, queries_.span(), pool_.layer(place), kv_offsets_.span());
  attention.kv = pool_.layer(place).data;
  attention.scale = spec.attention.scale;
  device_.attend(attention);
  recall_.add(place, attention);
  return attention.partials;
}

std::vector<FastStep::Result> FastStep::run(std::span<Sequence* const> sequences) {
  Forward::Input input;
  std::vector<const Sequence*> own_rows;
  std::vector<Result> results;
  while (!sequences.empty()) {
    const std::span<Sequence* const> of_rank = std::ranges::equal_range(
        sequences, sequences.front()->decoding_rank(), {}, &Sequence::decoding_rank);
    for (int64_t i = 0; i < std::ssize(of_rank); ++i)
      results.push_back({.index = std::ssize(input.tokens) + i});
    std::vector<const Sequence*> rows = add_rows(of_rank, input);
    if (of_rank.front()->is_decoded_here()) own_rows = std::move(rows);
    sequences = sequences.subspan(of_rank.size());
  }
  forward_.prepare(input);
  const AttentionArgs attention = prepare_attention(own_rows);
  prepare_states(own_rows);

  const int64_t key = recall_.prepare(own_rows) << 27 | forward_.key() << 24 | std::ssize(own_rows);
  group_.run_recorded(device_, key, [&] {
    forward_.embed();
    for (int layer = 0; layer < forward_.config().num_layers(); ++layer)
      forward_.finish_layer(layer, mix(layer, attention));
    forward_.sample();
  });
  const std::vector<Sampled> sampled = forward_.read_samples();
  for (Result& result : results) result.sampled = sampled[result.index];
  return results;
}

}  // namespace sfi
