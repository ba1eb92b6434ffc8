// The Selector's last steps.
#include <cmath>

#include "kernels/cpu/plain_device.h"
#include "kernels/keep_best.h"

namespace sfi::cpu {
namespace {

using RankedList = std::vector<RankedCandidate>;  // in order of position

// The last `budget` candidates, at the least that they score. Empty without recency.
RankedList nearest(int32_t end, const FinishArgs& options) {
  RankedList all;
  for (int32_t position = end - options.budget; position < end && options.recency > 0; ++position) {
    const auto distance = static_cast<float>(options.recent + end - position);
    all.push_back(rank_candidate(std::log(options.recency / distance), position));
  }
  return all;
}

// Leaves out followers that score no more than `floor`.
RankedList with_followers(std::span<const RankedCandidate> best, int32_t end, float floor,
                          const FinishArgs& options) {
  const float first_step = std::log(options.follow);
  const float later_step = std::log(options.follow_decay);
  float least = std::max(score_of(std::ranges::min(best)), floor);
  RankedList all;
  all.reserve(3 * best.size());
  float inherited = -INFINITY;  // by the token at `position`
  for (size_t i = 0; i < best.size(); ++i) {
    int32_t position = position_of(best[i]);
    all.push_back(std::max(best[i], rank_candidate(inherited, position)));
    inherited = std::max(inherited + later_step, score_of(best[i]) + first_step);
    const int32_t next = i + 1 < best.size() ? position_of(best[i + 1]) : end;
    for (++position; position < next && inherited > least; ++position) {
      all.push_back(rank_candidate(inherited, position));
      inherited += later_step;
    }
    if (position < next) inherited = -INFINITY;
    // Where a few tokens have nearly all the attention, their followers would cover the context.
    if (all.size() < 3 * best.size()) continue;
    keep_best(all, std::ssize(best));
    least = std::max(score_of(std::ranges::min(all)), floor);
  }
  return all;
}

// The two interleave at random, so this is written without branches.
RankedList higher_of(const RankedList& one, const RankedList& other) {
  RankedList all(one.size() + other.size());
  auto a = one.begin();
  auto b = other.begin();
  auto to = all.begin();
  for (; a != one.end() && b != other.end(); ++to) {
    const bool takes_a = position_of(*a) <= position_of(*b);
    const bool takes_b = position_of(*b) <= position_of(*a);
    *to = std::max(takes_a ? *a : 0, takes_b ? *b : 0);
    a += int{takes_a};
    b += int{takes_b};
  }
  all.erase(std::copy(b, other.end(), std::copy(a, one.end(), to)), all.end());
  return all;
}

}  // namespace

void PlainDevice::finish_selection(const FinishArgs& args) {
  const float fade = std::log(args.memory);
  const RankedList near = nearest(args.end_candidate, args);
  const float floor = near.empty() ? -INFINITY : score_of(near.front());
  threads_.for_each(args.num_lists(), [&](int64_t list, Scratch&) {
    const std::span best(args.best.address() + list * args.budget, args.budget);
    RankedCandidate* selection = args.selection.address() + list * args.budget;
    RankedList memory(selection, selection + (args.memory > 0 ? args.budget : 0));
    for (RankedCandidate& kept : memory)
      kept = rank_candidate(score_of(kept) + fade, position_of(kept));
    RankedList all = higher_of(with_followers(best, args.end_candidate, floor, args), memory);
    if (!near.empty()) {
      std::erase_if(all, [&](RankedCandidate each) { return score_of(each) < floor; });
      all = higher_of(all, near);
    }
    keep_best(all, args.budget);
    std::ranges::copy(all, selection);
  });
}

}  // namespace sfi::cpu
