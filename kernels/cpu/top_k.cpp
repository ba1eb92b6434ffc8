// The best candidates of each list. A sample gives a threshold that a little more than the budget
// reaches, so that only those need ranking.
#include <array>
#include <functional>
#include <vector>

#include "common/random.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/row_math.h"
#include "kernels/keep_best.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kSamplesPerPage = 8;
// Where most scores tie, no threshold helps, and a thread would hold the whole shard's candidates.
constexpr int64_t kMostBudgetsHeld = 8;

// Empty if the budget is too large a share for a threshold to help.
std::optional<float> estimate_threshold(const SelectorArgs& args, int64_t list) {
  constexpr int64_t kSpacing = kPageTokens / kSamplesPerPage;
  const double expected = static_cast<double>(args.budget) / kSpacing;
  const auto rank = static_cast<size_t>(expected + 3 * std::sqrt(expected) + 3);
  std::vector<float> sample;
  sample.reserve(args.pages.size() * kSamplesPerPage);
  for (int64_t page = 0; page < args.pages.size(); ++page) {
    const CandidateRange range(args, args.pages.address()[page]);
    const float* scores = evidence_lines(args, list, page);
    const auto shift = static_cast<int64_t>(random_bits(0, page) % kSpacing);
    for (int64_t token = range.begin + shift; token < range.end; token += kSpacing) {
      if (!std::isnan(scores[token])) sample.push_back(scores[token]);
    }
  }
  if (rank >= sample.size()) return std::nullopt;
  std::ranges::nth_element(sample, sample.begin() + static_cast<int64_t>(rank), std::greater());
  return sample[rank];
}

// The best that reach the threshold, if any, in order of position. None scores below `floor`.
std::vector<RankedCandidate> collect(const VectorKernels& kernels, const SelectorArgs& args,
                                     int64_t list, std::optional<float> threshold, float floor) {
  std::vector<RankedCandidate> ranked;
  ranked.reserve(2 * static_cast<size_t>(args.budget));
  std::array<int32_t, kPageTokens> tokens{};
  for (int64_t index = 0; index < args.pages.size(); ++index) {
    const AttentionPage& page = args.pages.address()[index];
    const CandidateRange range(args, page);
    const float* scores = evidence_lines(args, list, index);
    if (index + 2 < args.pages.size()) prefetch_lines(scores + 2 * args.page_stride(), 1);
    const int64_t count =
        threshold ? kernels.find_at_least(scores, *threshold, tokens.data()) : kPageTokens;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t token = threshold ? tokens[i] : i;
      if (!range.holds(token)) continue;
      ranked.push_back(rank_candidate(std::max(scores[token], floor), page.first_position + token));
    }
    if (std::ssize(ranked) > kMostBudgetsHeld * args.budget) keep_best(ranked, args.budget);
  }
  keep_best(ranked, args.budget);
  return ranked;
}

}  // namespace

void CpuDevice::score_candidates(const ScoreArgs& call) {
  const auto& [args, all_sums, best] = call;
  const bool by_evidence = args.options.ranks_by_evidence();
  if (!by_evidence) write_scores(args, all_sums);
  find_best(args, by_evidence ? all_sums : all_sums.first(0), best);
}

void CpuDevice::find_best(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums,
                          DeviceSpan<RankedCandidate> best) {
  const bool by_evidence = !all_sums.empty();
  context_.threads.for_each(args.num_lists(), [&](int64_t list, Scratch&) {
    const auto weight =
        static_cast<float>(by_evidence ? mixture_of(args, all_sums, list).evidence : 1);
    const float floor = by_evidence ? static_cast<float>(kLeastMixture) / weight : kMinusInfinity;
    std::optional<float> threshold = estimate_threshold(args, list);
    if (threshold <= floor) threshold.reset();
    std::vector<RankedCandidate> ranked =
        collect(context_.kernels.vector, args, list, threshold, floor);
    if (threshold && std::ssize(ranked) < args.budget) {
      ranked = collect(context_.kernels.vector, args, list, std::nullopt, floor);
    }
    if (by_evidence) {
      for (RankedCandidate& kept : ranked)
        kept = rank_candidate(std::log(weight * score_of(kept)), position_of(kept));
    }
    ranked.resize(args.budget, 0);
    std::ranges::copy(ranked, best.address() + list * args.budget);
  });
}

void CpuDevice::pick_candidates(const PickArgs& args) {
  context_.threads.for_each(args.num_lists, [&](int64_t list, Scratch&) {
    std::vector<RankedCandidate> ranked;
    for (int64_t run = list; run * args.budget < args.best.size(); run += args.num_lists) {
      const RankedCandidate* begin = args.best.address() + run * args.budget;
      const int64_t before = std::ssize(ranked);
      ranked.insert(ranked.end(), begin, std::find(begin, begin + args.budget, 0));
      std::ranges::inplace_merge(ranked, ranked.begin() + before, {}, position_of);
      keep_best(ranked, args.budget);
    }
    std::ranges::copy(ranked, args.selected.address() + list * args.budget);
  });
}

}  // namespace sfi::cpu
