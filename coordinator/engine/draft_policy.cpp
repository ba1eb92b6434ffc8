#include "coordinator/engine/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sfi {
namespace {

constexpr double kFadePerToken = 0.985;
// The prior for a sequence that has not drafted lately: nine drafts in ten are accepted.
constexpr double kPriorAccepted = 4.5, kPriorRejected = 0.5;
constexpr double kCreditPerToken = 0.01, kMostCredit = 6, kMostAdvance = 2;
// The costs are estimates, so drafts must promise this gain. Fast steps' have the more unknowns.
constexpr double kLeastCopyGain = 1.03, kLeastFastGain = 1.15;

}  // namespace

DraftPolicy::Choice DraftPolicy::choose_copies(const DraftCosts& costs) const {
  constexpr double kHopeless = 0.02;
  Choice best{0, 1 / costs.slow_seconds(1)};
  const double least_rate = kLeastCopyGain * best.tokens_per_second;
  double num_tokens = 1;  // the expected yield of a span with `count` drafts
  double all_right = 1;
  for (int32_t count = 1; count <= costs.max_drafts; ++count) {
    all_right *= copier_.chance(count - 1);
    if (all_right < kHopeless) break;
    num_tokens += all_right;
    const double rate = num_tokens / costs.slow_seconds(count + 1);
    if (rate > std::max(best.tokens_per_second, least_rate)) best = {count, rate};
  }
  return best;
}

// The next span's match is not known yet, so the present one stands in for it.
int32_t DraftPolicy::count_fast_drafts(const DraftCosts& costs) const {
  const double accepted = num_accepted_ + kPriorAccepted;
  const double chance = accepted / (accepted + num_rejected_ + kPriorRejected);
  // Caps a span's time at two dense steps, plus one for each draft that was accepted lately.
  const double most_seconds = costs.slow_seconds(1) * (2 + num_accepted_);
  const double rate_without = choose_copies(costs).tokens_per_second;
  Choice best{0, kLeastFastGain * rate_without};
  double num_tokens = 1;
  for (int32_t count = 1; count <= costs.max_drafts; ++count) {
    num_tokens = 1 + chance * num_tokens;
    const double seconds = count * costs.fast_seconds + costs.slow_seconds(count + 1);
    if (count > 1 && seconds > most_seconds) break;
    const double refreshes = std::min(1 - chance + num_tokens / costs.min_gap, 1.0);
    const double rate = num_tokens / (seconds + refreshes * costs.refresh_seconds);
    if (rate > best.tokens_per_second) best = {count, rate};
  }
  // The more that drafts promise, the more they may risk beyond their credit. A start must be able
  // to pay for its own failure, since a short answer would never earn that back.
  const double advance = std::min(2 * (best.tokens_per_second / rate_without - 1), kMostAdvance);
  const double failed_start = costs.refresh_seconds + costs.fast_seconds + costs.slow_seconds(2);
  const double stake = fast_span_ ? 0 : failed_start / costs.slow_seconds(1) - 1;
  return credit_ + advance > stake ? best.count : 0;
}

void DraftPolicy::propose(const SequenceText& text, const DraftCosts& costs,
                          std::vector<Token>& drafts) {
  copier_.catch_up(text);
  fast_span_.reset();
  if (drafts.empty()) {
    drafts = copier_.drafts(choose_copies(costs).count);
    return;
  }
  const auto count = static_cast<int32_t>(drafts.size());
  const double dense = costs.slow_seconds(1);
  fast_span_ = {(count * costs.fast_seconds + costs.slow_seconds(count + 1)) / dense,
                costs.refresh_seconds / dense, costs.min_gap};
}

// A step counts at most one rejection, since drafts after the first wrong one had no chance.
void DraftPolicy::observe(int32_t num_drafted, int32_t num_accepted) {
  const int32_t num_tokens = num_accepted + 1;
  const double fade = std::pow(kFadePerToken, num_tokens);
  num_accepted_ *= fade;
  num_rejected_ *= fade;
  credit_ += kCreditPerToken * num_tokens;
  if (const std::optional<SpanCost> cost = std::exchange(fast_span_, {})) {
    num_accepted_ += num_accepted;
    num_rejected_ += num_accepted < num_drafted ? 1 : 0;
    const double refreshes =
        num_accepted == 0 ? 1 : std::min(static_cast<double>(num_tokens) / cost->min_gap, 1.0);
    credit_ += num_tokens - cost->steps - refreshes * cost->refresh;
  }
  credit_ = std::min(credit_, kMostCredit);
}

}  // namespace sfi
