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
  AttentionArgs attention = prepare_attention(own_rows);

  const int64_t key = recall_.prepare(own_rows) << 27 | forward_.key() << 24 | std::ssize(own_rows);
  group_.run_recorded(device_, key, [&] {
    forward_.embed();
    for (int layer = 0; layer < forward_.config().num_layers(); ++layer) {
      if (!own_rows.empty()) {
        forward_.project(layer);
        forward_.rotate(layer, 0, queries_.span(), pool_.layer(layer), kv_offsets_.span());
        attention.kv = pool_.layer(layer).data;
        attention.scale = forward_.config().layers[layer].attention.scale;
        device_.attend(attention);
        recall_.add(layer, attention);
      }
      forward_.finish_layer(layer, attention.partials);
    }
    forward_.sample();
  });
  const std::vector<Sampled> sampled = forward_.read_samples();
  for (Result& result : results) result.sampled = sampled[result.index];
  return results;
}

}  // namespace sfi
