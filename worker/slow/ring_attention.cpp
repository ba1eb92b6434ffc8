#include "worker/slow/ring_attention.h"

namespace sfi {

void RingAttention::prepare(const StepLayout& layout, bool is_sparse) {
  layout_ = &layout;
  is_sparse_ = is_sparse;
  local_kv_offsets_.assign(layout.local_kv_offsets);
  travelling_kv_offsets_.assign(layout.travelling_kv_offsets);
  travelling_kv_moves_.assign(layout.travelling_kv_moves);
  gathered_.resize(layout.gathered.total());
  partials_.resize(layout.rows.total() * partial_size(heads_));
  if (is_sparse) {
    sparse_.prepare(layout);
    return;
  }
  const int64_t block_size = pool_.layout().block_size();
  while (tables_.size() < layout.parts.size()) tables_.emplace_back(parts_.device);
  for (size_t part = 0; part < layout.parts.size(); ++part)
    tables_[part].upload(layout.parts[part], stream_.batch_blocks(), block_size);
  shared_tables_.upload(layout.shared, stream_.batch_blocks(), block_size);
}

KvRows RingAttention::travelling_kv() const {
  return KvRows::packed(gathered_.span().as<Bf16>(), heads_.kv_row_size());
}

void RingAttention::project(int layer) {
  const DeviceSpan<float> queries =
      layout_->gathered.of(gathered_.span(), parts_.communicator.rank());
  parts_.forward.project(layer);
  parts_.forward.rotate(layer, 0, queries, kv_of(layer), local_kv_offsets_.span());
  parts_.forward.rotate(layer, local_kv_offsets_.span().size(), queries, travelling_kv(),
                        travelling_kv_offsets_.span());
}

void RingAttention::store_kv(int layer) {
  in_ring([&] { parts_.communicator.all_gather(gathered_.span(), layout_->travelling_kv); });
  copy_travelling_kv(layer);
}

AttendedLayer RingAttention::attend(int layer, DeviceSpan<float> evidence) {
  if (layout_->is_relayed()) {
    relay_.run({heads_, *layout_, gathered_.span(), partials_.span(),
                [&] { copy_travelling_kv(layer); },
                [&](int owner) { attend_locally(layer, owner, evidence); }});
  } else {
    in_ring([&] { parts_.communicator.all_gather(gathered_.span(), layout_->gathered); });
    copy_travelling_kv(layer);
    is_sparse_ ? sparse_.attend(layer, gathered_.span(), partials_.span())
               : attend_locally(layer, 0, evidence);
    in_ring([&] { parts_.communicator.merge_partials(heads_, partials_.span(), layout_->rows); });
  }
  return {layer, kv_of(layer), gathered_.span(), partials_.span()};
}

void RingAttention::copy_travelling_kv(int layer) {
  if (layout_->travelling_kv_moves.empty()) return;
  parts_.device.copy_kv(
      {heads_.kv_row_size(), travelling_kv(), kv_of(layer), travelling_kv_moves_.span()});
}

void RingAttention::in_ring(const std::function<void()>& enqueue) {
  if (parts_.communicator.size() > 1) parts_.timeline.run(Phase::ring, enqueue);
}

// The pages in device memory come first. Prefixes that several sequences share, and batches of
// streamed pages, are then merged into those results.
void RingAttention::attend_locally(int layer, size_t part, DeviceSpan<float> evidence) {
  const auto call = [&](AttentionArgs args, DeviceSpan<const Bf16> kv, bool merges) {
    if (args.groups.empty()) return;
    args.heads = heads_;
    args.queries = gathered_.span();
    args.kv = kv;
    args.partials = partials_.span();
    args.merge = merges;
    args.evidence = evidence;
    args.scale = parts_.forward.config().layers[layer].attention.scale;
    parts_.timeline.run(Phase::attention, [&] { parts_.device.attend(args); });
  };
  call(tables_[part].in_pool(), kv_of(layer).data, false);
  if (layout_->is_relayed()) return;
  call(shared_tables_.in_pool(), kv_of(layer).data, true);
  for (int64_t batch = 0; batch < stream_.batches_per_layer(); ++batch) {
    DeviceSpan<const Bf16> staged;
    parts_.timeline.run(Phase::streaming, [&] { staged = stream_.next_batch(); });
    call(tables_[part].in_batch(batch), staged, true);
    call(shared_tables_.in_batch(batch), staged, true);
  }
}

}  // namespace sfi
