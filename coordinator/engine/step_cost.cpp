#include "coordinator/engine/step_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kvstore/page_layout.h"
#include "model/parameter_counts.h"
#include "worker/slow/step_layout.h"

namespace sfi {
namespace {

// A lone sequence's steps are told apart by their drafts, and a batch's by its size.
size_t size_class_of(int64_t num_sequences, int64_t num_drafts) {
  constexpr std::array<int64_t, 11> kLeastDrafts{1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48};
  if (num_sequences == 1)
    return std::ranges::upper_bound(kLeastDrafts, num_drafts) - kLeastDrafts.begin();
  return kLeastDrafts.size() +
         std::bit_width(static_cast<uint64_t>(std::min<int64_t>(num_sequences, 2048)));
}

}  // namespace

ModelCost ModelCost::of(const ModelConfig& config, const HostWeights& weights, const Split& split) {
  const ParameterCounts counts = ParameterCounts::of(config);
  const ExpertSpec experts = config.experts() != nullptr ? *config.experts() : ExpertSpec{1};
  const auto unchosen_bytes = static_cast<double>(split.group_size * weights.unchosen_bytes());
  std::vector<Mixer> mixers(config.layers.size());
  std::ranges::transform(config.layers, mixers.begin(), &LayerSpec::mixer);
  return {
      .weight_bytes =
          static_cast<double>(split.group_size * weights.bytes_per_step()) + unchosen_bytes,
      .token_bytes = static_cast<double>(split.head_parts * PageLayout(config).token_bytes()),
      .row_flops = 2 * static_cast<double>(split.group_size * counts.layers),
      .pair_flops = split.head_parts * attention_flops(config),
      .unchosen_bytes = unchosen_bytes,
      .unchosen_share = 1 - experts.routing.num_chosen / static_cast<double>(experts.num_experts),
      // The Selector passes about four times over the evidence of two rows.
      .refresh_bytes = 4.0 * split.head_parts * config.num_layers(Mixer::full) *
                       (2 * config.heads.num_heads + config.heads.num_kv_heads) * sizeof(float),
      .mixers = std::move(mixers)};
}

void StepCost::fix(const DeviceLimits& speeds) {
  seconds_per_byte_ = 1 / speeds.bytes_per_second;
  seconds_per_flop_ = 1 / speeds.flops;
  byte_variance_ = flop_variance_ = covariance_ = 0;
}

Work StepCost::without_unchosen(Work work, int64_t num_rows) const {
  const auto other_rows = static_cast<double>(std::max<int64_t>(num_rows - 1, 0));
  work.bytes -= model_.unchosen_bytes * std::pow(model_.unchosen_share, other_rows);
  return work;
}

Work StepCost::rows(int64_t position, int64_t num_rows) const {
  const auto first = static_cast<double>(position);
  const auto count = static_cast<double>(num_rows);
  return {
      first * model_.token_bytes,
      count * (model_.row_flops + model_.pair_flops * (first + count / 2)),
      static_cast<double>(std::max<int64_t>(position - first_on_disk_, 0)) * model_.token_bytes};
}

// The last layer is not counted, since a chunk usually needs only its KV.
int64_t StepCost::count_paged(const Range& layers) const {
  const auto first = model_.mixers.begin();
  return std::count(first + layers.first, first + std::min<int64_t>(layers.end(), num_layers() - 1),
                    Mixer::full);
}

Work StepCost::chunk(const Range& chunk_rows, const Range& layers, double attention_share) const {
  const auto share_of = [](int64_t part, int64_t whole, double otherwise) {
    return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : otherwise;
  };
  const int64_t last = num_layers() - 1;
  const double of_layers = share_of(std::min(layers.end(), last) - layers.first, last, 1);
  const double of_paged = share_of(count_paged(layers), count_paged({0, last}), of_layers);
  const double products = static_cast<double>(chunk_rows.count) * model_.row_flops;
  const Work whole = rows(chunk_rows.first, chunk_rows.count);
  return {of_layers * without_unchosen(weights(), chunk_rows.count).bytes +
              of_paged * attention_share * whole.bytes,
          of_layers * products + of_paged * attention_share * (whole.flops - products),
          of_paged * whole.disk_bytes};
}

Work StepCost::refresh(int64_t length, int64_t support) const {
  if (length <= support) return {};
  return {static_cast<double>(length) * model_.refresh_bytes +
          2 * static_cast<double>(support) * model_.token_bytes};
}

// A size that has not been timed is taken to be like those that have, since a long span that is
// tried in vain costs many steps' time. It keeps a little of the benefit of any doubt about the
// cost of arithmetic, or else one slow measurement might end all drafting.
double StepCost::draft_factor(size_t size_class) const {
  if (const std::optional<double> own = draft_factors_.at(size_class)) return *own;
  const double doubt = std::clamp(byte_variance_ + flop_variance_ - 2 * covariance_, 0.0, 1.0);
  double weight = 0.3, sum = -weight * std::sqrt(doubt) / 2;
  for (const std::optional<double>& factor : draft_factors_) {
    if (!factor) continue;
    sum += std::log(*factor);
    ++weight;
  }
  return std::exp(sum / weight);
}

Work StepCost::checked_rows(int64_t position, int64_t num_drafts, int64_t num_sequences) const {
  return rows(position, 1) + Work{0, rows(position + 1, num_drafts).flops *
                                         draft_factor(size_class_of(num_sequences, num_drafts))};
}

// The step's error is shared between the two factors by their shares of its time, as in a
// normalised least mean squares filter. A share that is small beside the noise teaches little.
void StepCost::observe_checking(const Work& work, double measured_seconds,
                                const Checking& checking) {
  constexpr double kNoise = 0.05;
  const size_t size_class = size_class_of(checking.num_sequences, checking.num_drafts);
  const double rate = draft_factors_.at(size_class) ? 0.4 : 0.9;
  const double factor = draft_factor(size_class);
  const double drafts = factor * checking.flops * seconds_per_flop_;
  const double refreshes = refresh_factor_ * checking.refresh_bytes * seconds_per_byte_;
  const double predicted =
      busy_seconds({work.bytes - checking.refresh_bytes, work.flops - checking.flops}) + drafts +
      refreshes;
  const double error = std::log(std::clamp(measured_seconds / predicted, 0.5, 2.0));
  const double step =
      rate * error / (std::pow(std::hypot(drafts, refreshes) / predicted, 2) + kNoise) / predicted;
  draft_factors_[size_class] = std::clamp(factor * std::exp(step * drafts), 0.01, 100.0);
  refresh_factor_ = std::clamp(refresh_factor_ * std::exp(step * refreshes), 0.1, 10.0);
}

void StepCost::observe_fast(double seconds_per_row) {
  slow_steps_since_fast_ = 0;
  const double before = fast_seconds_.value_or(seconds_per_row);
  fast_seconds_ = before + (std::min(seconds_per_row, 3 * before) - before) / 4;
}

double StepCost::seconds(const Work& work) const {
  return std::max(busy_seconds(work), work.disk_bytes * seconds_per_disk_byte_);
}

double StepCost::busy_seconds(const Work& work) const {
  return work.bytes * seconds_per_byte_ + work.flops * seconds_per_flop_;
}

double StepCost::row_seconds(int64_t position, int64_t num_rows) const {
  return rows(position, num_rows).flops * seconds_per_flop_;
}

// Solves the quadratic rows(position, n).flops = flops for n, in the numerically stable form.
int64_t StepCost::rows_within(int64_t position, double seconds) const {
  const double flops = std::max(seconds, 0.0) / seconds_per_flop_;
  const double first_row = model_.row_flops + model_.pair_flops * static_cast<double>(position);
  const double root = std::sqrt(first_row * first_row + 2 * model_.pair_flops * flops);
  return static_cast<int64_t>(std::min(2 * flops / (first_row + root), double{INT32_MAX}));
}

// Even a tiny chunk takes as long as one rank needs for kMinShareRows rows, so the least chunk is
// what all ranks together can do in that time, or in the step's fixed time if that is longer.
int64_t StepCost::least_chunk_rows(int64_t position) const {
  const double flops = static_cast<double>(num_ranks_ * kMinShareRows) * model_.row_flops;
  return 1 + rows_within(position, std::max(fixed_seconds(position), flops * seconds_per_flop_));
}

void StepCost::observe(const Work& work, double measured_seconds, const ColdReads& reads,
                       const Checking& checking) {
  // An old fast step time is dropped. If it stopped exact mode drafting, nothing would correct it.
  constexpr int64_t kStaleAfter = 256;
  if (++slow_steps_since_fast_ > kStaleAfter) fast_seconds_.reset();
  // For the same reason, a factor above 1 slowly falls back.
  for (std::optional<double>& factor : draft_factors_) {
    if (factor > 1) *factor = std::pow(*factor, 0.999);
  }
  const double busy = std::max(measured_seconds - reads.wait_seconds, measured_seconds / 20);
  checking.num_drafts > 0 ? observe_checking(work, busy, checking) : observe_busy(work, busy);
  if (reads.disk_bytes > 0) {
    const double measured = reads.disk_seconds / static_cast<double>(reads.disk_bytes);
    seconds_per_disk_byte_ += (measured - seconds_per_disk_byte_) / 4;
  }
  // Only a step that read from the disk, or was expected to, shows where the disk's pages begin.
  if (reads.disk_bytes > 0 || work.disk_bytes > 0)
    first_on_disk_ = std::min<int64_t>(reads.first_disk_position, memory_tokens_);
}

// A Kalman filter on the logarithms of the costs per byte and per flop. A step mostly corrects the
// cost that dominated it, and moves the other according to their covariance. An outlier, such as
// the first step after a pause, counts as at most three times slower than predicted.
void StepCost::observe_busy(const Work& work, double measured_seconds) {
  // The variances of one step's measurement, and of the costs' drift between steps.
  constexpr double kNoise = 0.05, kCommonDrift = 0.005, kOwnDrift = 0.001;
  const double predicted = busy_seconds(work);
  const double error = std::log(std::min(measured_seconds / predicted, 3.0));
  const double bytes_share = work.bytes * seconds_per_byte_ / predicted;
  const double with_bytes = byte_variance_ * bytes_share + covariance_ * (1 - bytes_share);
  const double with_flops = covariance_ * bytes_share + flop_variance_ * (1 - bytes_share);
  const double variance = with_bytes * bytes_share + with_flops * (1 - bytes_share) + kNoise;
  seconds_per_byte_ *= std::exp(with_bytes / variance * error);
  seconds_per_flop_ *= std::exp(with_flops / variance * error);

  // A cost's own drift stops at a variance of 1, or an untested cost would jump on one sample.
  const auto drifted = [](double doubt) {
    return doubt + (doubt < 1 ? kOwnDrift : 0) + kCommonDrift;
  };
  byte_variance_ = drifted(byte_variance_ - with_bytes * with_bytes / variance);
  flop_variance_ = drifted(flop_variance_ - with_flops * with_flops / variance);
  covariance_ += kCommonDrift - with_bytes * with_flops / variance;
}

}  // namespace sfi
