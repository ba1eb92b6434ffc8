#include "worker/slow/sparse_attention.h"

#include <numeric>

#include "worker/sparse_tables.h"

namespace sfi {

void SparseAttention::prepare(const StepLayout& layout) {
  const Span& span = *layout.spans.front().span;
  expect(layout.spans.size() == 1 && span.first_position % kPageTokens == 0 &&
             span.num_chunk_rows() % kPageTokens == 0 && span.num_tail_rows == 0,
         "a sparse step of whole pages");
  layout_ = &layout;
  sequence_ = layout.spans.front().sequence;
  const int rank = parts_.communicator.rank(), num_ranks = parts_.communicator.size();
  places_ = {span.first_position / kPageTokens, span.num_rows / kPageTokens,
             (rank + num_ranks - sequence_->table.pages().front().owner) % num_ranks, num_ranks,
             heads_.num_kv_heads};
  num_layers_ = 0;

  warm_.clear();
  cold_.clear();
  std::vector<KvMove> moves;
  for (const AttentionPage& page : layout.parts.front().pages) {
    const bool is_cold = index_in_stream(page.offset).has_value();
    (is_cold ? cold_ : warm_).push_back(page);
    if (!is_cold && page.evidence_index >= sequence_->num_summarized)
      moves.push_back(summary_move(heads_, page, sequence_->summary_page_offsets));
  }
  warm_moves_.assign(moves);
  upload_tables(warm_);
  means_ = mean_tables_.upload(
      runs_over_means(places_, layout.parts.front().rows, sequence_->summary_page_offsets));

  const auto lse_size = static_cast<int32_t>(partial_size(without_outputs(heads_)));
  taking_lse_.assign({{heads_.query_size(), 0, heads_.num_heads, span.num_rows,
                       static_cast<int32_t>(partial_size(heads_)), lse_size}});
  lse_.resize(int64_t{span.num_rows} * lse_size);
  scores_.resize(places_.num_lines() * places_.line_size());
  uses_.resize(scores_.span().size());
  all_best_.resize(num_ranks * places_.num_lines());
  num_whole_.resize(pool_.layout().num_layers * places_.num_lines());
}

void SparseAttention::upload_tables(const std::vector<AttentionPage>& pages) {
  tables_.upload(runs_over(places_, layout_->parts.front().rows, pages), stream_.batch_blocks(),
                 pool_.layout().block_size());
}

void SparseAttention::start_stream(std::span<AttentionPage> pages, int place) {
  std::map<PageId, AttentionPage*> by_id;
  std::vector<PageId> ids;
  for (AttentionPage& page : pages) {
    ids.push_back(sequence_->table.pages()[page.first_position / kPageTokens].id);
    by_id[ids.back()] = &page;
  }
  parts_.device.synchronize();  // the last layer's batches have left the stream's buffers
  for (int64_t index = 0; const PageId id : stream_.start(ids, {place, 1}, false))
    by_id.at(id)->offset = offset_of_streamed(index++);
}

DeviceSpan<const Bf16> SparseAttention::next_batch() {
  DeviceSpan<const Bf16> staged;
  parts_.timeline.run(Phase::streaming, [&] { staged = stream_.next_batch(); });
  return staged;
}

// A page is summarised in the step that writes it. So only those from the prefix cache can be cold.
void SparseAttention::summarize(int place) {
  const DeviceSpan<Bf16> kv = pool_.layer(place).data;
  parts_.device.summarize({heads_, kv, kv, warm_moves_.span()});
  std::vector<AttentionPage> pages;
  std::ranges::copy_if(cold_, std::back_inserter(pages), [&](const AttentionPage& page) {
    return page.evidence_index >= sequence_->num_summarized;
  });
  if (pages.empty()) return;
  start_stream(pages, place);
  std::vector<KvMove> moves(pages.size());
  for (AttentionPage page : pages) {
    const int64_t index = index_in_stream(page.offset).value();
    page.offset = index % stream_.batch_blocks() * pool_.layout().block_size();
    moves[index] = summary_move(heads_, page, sequence_->summary_page_offsets);
  }
  for (DeviceSpan<const KvMove> rest = cold_moves_.assign(moves); !rest.empty();) {
    const int64_t count = std::min(rest.size(), stream_.batch_blocks());
    parts_.device.summarize({heads_, next_batch(), kv, rest.first(count)});
    rest = rest.subspan(count);
  }
}

void SparseAttention::choose(const AttentionArgs& means) {
  Communicator& ring = parts_.communicator;
  const HeadShape sums = without_outputs(heads_);
  const Blocks lines = Blocks::equal(ring.size(), places_.num_lines());
  AttentionArgs summing = means;
  summing.needs_outputs = false;
  parts_.device.attend(summing);
  taking_lse_.run(means.partials, lse_.span());
  ring.merge_partials(sums, lse_.span(), layout_->rows);
  ring.all_gather(lse_.span(), layout_->rows.times(partial_size(sums)));
  parts_.device.score_blocks(
      {places_, means, lse_.span(), scores_.span(), lines.of(all_best_.span(), ring.rank())});
  ring.all_gather(all_best_.span(), lines);
  parts_.device.choose_blocks(
      {places_, scores_.span(), all_best_.span(), sequence_->options().sparse_threshold,
       kPageTokens * heads_.group_size(), uses_.span(),
       num_whole_.span().subspan(num_layers_++ * places_.num_lines(), places_.num_lines())});
}

void SparseAttention::prepare_chosen_cold_pages(int place) {
  const std::vector<BlockUse> uses = download(parts_.device, uses_.span());
  std::vector<bool> is_chosen(places_.line_size() / kBlocksPerPage);
  for (size_t i = 0; i < uses.size(); ++i) {
    if (uses[i] == BlockUse::whole) is_chosen[i % places_.line_size() / kBlocksPerPage] = true;
  }
  std::vector<AttentionPage> pages = warm_;
  std::ranges::copy_if(cold_, std::back_inserter(pages),
                       [&](const AttentionPage& page) { return is_chosen[page.evidence_index]; });
  start_stream(std::span(pages).subspan(warm_.size()), place);
  upload_tables(pages);
}

void SparseAttention::attend(int layer, DeviceSpan<const float> queries,
                             DeviceSpan<float> partials) {
  const ModelConfig& config = parts_.forward.config();
  const int place = config.place_of(layer);
  const auto over = [&](AttentionArgs args, DeviceSpan<const Bf16> kv) {
    args.heads = heads_;
    args.queries = queries;
    args.kv = kv;
    args.partials = partials;
    args.scale = config.layers[layer].attention.scale;
    return args;
  };
  const auto add = [&](AttentionArgs args, bool of_means) {
    args.merge = !of_means;
    args.choice = {uses_.span(), places_.line_size(), of_means};
    parts_.timeline.run(Phase::attention, [&] { parts_.device.attend(args); });
  };
  const AttentionArgs means = over(means_, pool_.layer(place).data);
  summarize(place);
  parts_.timeline.run(Phase::selector, [&] { choose(means); });
  if (!cold_.empty()) prepare_chosen_cold_pages(place);
  add(means, true);
  add(over(tables_.in_pool(), means.kv), false);
  for (int64_t batch = 0; !cold_.empty() && batch < stream_.batches_per_layer(); ++batch)
    add(over(tables_.in_batch(batch), next_batch()), false);
}

BlockCounts SparseAttention::finish(bool ends_chunk) {
  if (ends_chunk) sequence_->num_summarized = static_cast<int32_t>(warm_.size() + cold_.size());
  const std::vector<int32_t> num_whole =
      download(parts_.device, num_whole_.span().first(num_layers_ * places_.num_lines()));
  BlockCounts counts{std::reduce(num_whole.begin(), num_whole.end(), int64_t{0})};
  for (int32_t run = 0; run < places_.num_runs; ++run)
    counts.num_seen += num_layers_ * places_.num_kv_heads * places_.num_seen(run);
  return counts;
}

}  // namespace sfi
