#include "worker/slow/support_histogram.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "common/sizes.h"

namespace sfi {
namespace {

constexpr int32_t kVotesPerList = 8;
// A token is an attention sink if the lists that vote for it exceed both this share and this count.
constexpr double kSinkShare = 0.2;
constexpr double kSinkLists = 2;

}  // namespace

int32_t SupportBins::edge(int32_t bin) const {
  return static_cast<int32_t>(ceil_div(int64_t{bin} * num_tokens, count));
}

void SupportHistogram::add(std::span<const RankedCandidate> best, int32_t budget) {
  if (bins_.count == 0) return;
  std::vector<RankedCandidate> top(std::min(budget, kVotesPerList));
  for (; !best.empty(); best = best.subspan(budget)) {
    const std::span<const RankedCandidate> list = best.first(budget);
    std::ranges::partial_sort_copy(list, top, std::greater());
    const auto weight_of = [highest = score_of(top.front())](RankedCandidate each) {
      return std::exp(score_of(each) - highest);
    };
    double total = 0;
    for (const RankedCandidate each : list) total += weight_of(each);
    if (!std::isfinite(total)) continue;  // the model's activations overflowed
    for (const RankedCandidate each : top) {
      Votes& votes = votes_[position_of(each)];
      votes.weight += std::pow(weight_of(each) / total, 2);
      ++votes.num_lists;
    }
    ++num_lists_;
  }
}

std::vector<float> SupportHistogram::take(Group& group) {
  if (bins_.count == 0) return {};
  Ballot own{std::exchange(num_lists_, 0)};
  for (const auto& [position, votes] : std::exchange(votes_, {}))
    own.votes.push_back({position, votes.weight, votes.num_lists});
  for (const Ballot& ballot : group.tell_all(own)) {
    num_lists_ += ballot.num_lists;
    for (const Votes& votes : ballot.votes) {
      votes_[votes.position].weight += votes.weight;
      votes_[votes.position].num_lists += votes.num_lists;
    }
  }
  if (num_lists_ == 0) return {};
  const double most_lists =
      std::max(kSinkShare * static_cast<double>(std::exchange(num_lists_, 0)), kSinkLists);
  std::vector<double> sums(bins_.count);
  double total = 0;
  for (const auto& [position, votes] : std::exchange(votes_, {})) {
    if (static_cast<double>(votes.num_lists) > most_lists) continue;
    total += votes.weight;
    if (position < bins_.num_tokens) sums[bins_.bin_of(position)] += votes.weight;
  }
  std::vector<float> shares(sums.size());
  std::ranges::transform(sums, shares.begin(), [&](double sum) {
    return total > 0 ? static_cast<float>(sum / total) : 0.0F;
  });
  return shares;
}

}  // namespace sfi
