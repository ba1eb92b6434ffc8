#include "measure/eval/support_probe.h"

#include <cmath>

namespace sfi {

// Every row but the last made a draft, and its key still lies in the working set, after the
// support.
void SupportProbe::start(const SpanLayout& span) {
  const HeadShape& heads = config_.heads;
  const int32_t first_slot = span.sequence->working_set.size();
  AttentionTables tables;
  span.sequence->add_working_pages(first_slot + span.span->num_drafts, tables.pages);
  for (int32_t i = 0; i < span.span->num_drafts; ++i)
    tables.rows.push_back({span.first_sample_query + i * heads.query_size(), i, first_slot + i});
  tables.close_group(0);
  args_ = tables_.upload(tables);
  args_.heads = heads;
  args_.partials = kept_.resize(span.span->num_drafts * partial_size(heads));
}

void SupportProbe::add_layer(const SpanLayout& span, const AttendedLayer& layer) {
  if (config_.place_of(layer.layer) == 0) start(span);
  const HeadShape& heads = config_.heads;
  const int64_t size = partial_size(heads);
  args_.queries = layer.queries;
  args_.kv = layer.pool.data;
  args_.scale = config_.layers[layer.layer].attention.scale;
  device_.attend(args_);
  const std::vector<float> kept = download(device_, args_.partials);
  const std::vector<float> whole =
      download(device_, layer.partials.subspan(span.first_sample_row * size, std::ssize(kept)));
  for (int64_t row = 0; row < std::ssize(sums_); ++row) {
    for (int64_t head = 0; head < heads.num_heads; ++head) {
      const int64_t lse = row * size + heads.query_size() + head;
      // The drafts' own keys are approximate, and so may weigh a little more than the true ones.
      sums_[row] += std::min(std::exp(kept[lse] - whole[lse]), 1.0F);
    }
  }
}

void SupportProbe::on_layer(const SpanLayout& span, const AttendedLayer& layer) {
  if (span.span->num_drafts == 0) return;
  const int place = config_.place_of(layer.layer), num_layers = config_.num_layers(Mixer::full);
  if (place == 0) sums_.assign(span.span->num_drafts, 0);
  if (span.sequence->is_decoded_here()) add_layer(span, layer);
  if (place + 1 < num_layers) return;
  const int num_summed = num_layers * config_.heads.num_heads * group_.share().split.head_parts;
  Observation means{span.span->sequence, span.span->first_position,
                    std::vector<float>(sums_.size())};
  for (const std::vector<double>& sums : group_.tell_all(sums_)) {
    for (size_t i = 0; i < sums.size(); ++i)
      means.values[i] += static_cast<float>(sums[i] / num_summed);
  }
  send_(std::vector{std::move(means)});
}

}  // namespace sfi
