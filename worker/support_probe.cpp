#include "worker/support_probe.h"

#include <cmath>

namespace sfi {

// The rows that drafted are all but the last, and their keys still lie behind the support.
SupportProbe::SupportProbe(Device& device, const HeadShape& heads, const SpanLayout& span)
    : device_(device), heads_(heads), span_(span), sums_(span.span->num_drafts) {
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

void SupportProbe::add_layer(DeviceSpan<const float> queries, const KvRows& pool, float scale,
                             DeviceSpan<const float> partials) {
  const int64_t size = partial_size(heads_);
  args_.queries = queries;
  args_.kv = pool.data;
  args_.scale = scale;
  device_.attend(args_);
  const std::vector<float> kept = download(device_, args_.partials);
  const std::vector<float> whole =
      download(device_, partials.subspan(span_.first_sample_row * size, std::ssize(kept)));
  for (int64_t row = 0; row < std::ssize(sums_); ++row) {
    for (int64_t head = 0; head < heads_.num_heads; ++head) {
      const int64_t lse = row * size + heads_.query_size() + head;
      // The drafts' own keys are approximate, and so may weigh a little more than the true ones.
      sums_[row] += std::min(std::exp(kept[lse] - whole[lse]), 1.0F);
    }
  }
  ++num_layers_;
}

Observation SupportProbe::result() const {
  Observation observation{span_.span->sequence, span_.span->first_position};
  for (const double sum : sums_)
    observation.values.push_back(
        static_cast<float>(sum / static_cast<double>(num_layers_ * heads_.num_heads)));
  return observation;
}

}  // namespace sfi
