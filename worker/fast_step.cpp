#include "worker/fast_step.h"

namespace sfi {

std::vector<Sampled> FastStep::run(std::span<Sequence* const> sequences) {
  const HeadShape& heads = forward_.config().heads;
  Forward::Input input;
  AttentionTables tables;
  std::vector<int64_t> kv_offsets;
  std::vector<const Sequence*> rows;
  for (Sequence* sequence : sequences) sequence->working_set.append();
  // Padding repeats the last sequence, so it writes the very same KV to the same slot.
  const int64_t num_rows = device_.batch_bucket(std::ssize(sequences));
  for (int32_t row = 0; row < num_rows; ++row) {
    Sequence* sequence = sequences[std::min<size_t>(row, sequences.size() - 1)];
    rows.push_back(sequence);
    input.tokens.push_back(sequence->decoder->next_token());
    input.positions.push_back(sequence->decoder->next_position());
    sequence->decoder->add_fast_sample(input);
    const int32_t slot = sequence->working_set.size() - 1;
    kv_offsets.push_back(sequence->working_row(pool_.layout(), 0, slot));

    const size_t first_page = tables.pages.size();
    sequence->add_working_pages(slot + 1, tables.pages);
    tables.rows.push_back({row * heads.query_size(), row, slot});
    tables.close_group(first_page);
  }

  forward_.prepare(input);
  kv_offsets_.assign(kv_offsets);
  AttentionArgs attention = tables_.upload(tables);
  attention.bounds.group_pages = INT32_MAX;  // so one CUDA graph serves any working set size
  attention.heads = heads;
  attention.queries = queries_.resize(num_rows * heads.query_size());
  attention.partials = partials_.resize(num_rows * partial_size(heads));

  device_.run_recorded(recall_.prepare(rows) << 24 | num_rows, [&] {
    forward_.embed();
    for (int layer = 0; layer < forward_.config().num_layers(); ++layer) {
      forward_.project(layer);
      forward_.rotate(layer, 0, queries_.span(), pool_.layer(layer), kv_offsets_.span());
      attention.kv = pool_.layer(layer).data;
      attention.scale = forward_.config().layers[layer].attention.scale;
      device_.attend(attention);
      recall_.add(layer, attention);
      forward_.finish_layer(layer, attention.partials);
    }
    forward_.sample();
  });
  std::vector<Sampled> sampled = forward_.read_samples();
  sampled.resize(sequences.size());
  return sampled;
}

}  // namespace sfi
