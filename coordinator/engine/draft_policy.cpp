#include "coordinator/engine/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace sfi {
namespace {

constexpr double kFadePerToken = 0.985;
// The prior for a sequence that has not drafted lately: nine drafts in ten are accepted.
constexpr double kPriorAccepted = 4.5, kPriorRejected = 0.5;

}  // namespace

// A step counts at most one rejection, since drafts after the first wrong one had no chance.
void DraftPolicy::observe(int32_t num_drafted, int32_t num_accepted) {
  const double fade = std::pow(kFadePerToken, num_accepted + 1);
  num_accepted_ = num_accepted_ * fade + num_accepted;
  num_rejected_ = num_rejected_ * fade + (num_accepted < num_drafted ? 1 : 0);
}

int32_t DraftPolicy::count_fast_drafts(const DraftCosts& costs, int32_t most) const {
  const double accepted = num_accepted_ + kPriorAccepted;
  const double chance = accepted / (accepted + num_rejected_ + kPriorRejected);
  const double dense_seconds = costs.slow_seconds(1);
  // Caps a span's time at two dense steps, plus one for each draft that was accepted lately.
  const double most_seconds = dense_seconds * (2 + num_accepted_);
  int32_t best = 0;
  double best_rate = 1 / dense_seconds;
  double num_tokens = 1;  // the expected yield of a span with `count` drafts
  for (int32_t count = 1; count <= most; ++count) {
    num_tokens = 1 + chance * num_tokens;
    const double seconds = count * costs.fast_seconds + costs.slow_seconds(count + 1);
    if (best > 0 && seconds > most_seconds) break;
    const double refreshes = std::min(1 - chance + num_tokens / costs.min_gap, 1.0);
    const double rate = num_tokens / (seconds + refreshes * costs.refresh_seconds);
    if (rate <= best_rate) continue;
    best = count;
    best_rate = rate;
  }
  return best;
}

}  // namespace sfi
