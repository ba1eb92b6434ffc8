// The Selector, candidate by candidate. The evidence replaces the first line of logits, and the
// prior replaces the norms.
#include <functional>
#include <vector>

#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

struct Candidate {
  int32_t position;
  int64_t page_index;
  int64_t token;
};

std::vector<Candidate> local_candidates(const SelectorArgs& args) {
  std::vector<Candidate> all;
  for (int64_t index = 0; index < args.pages.size(); ++index) {
    const AttentionPage& page = args.pages.address()[index];
    const CandidateRange range(args, page);
    for (int token = range.begin; token < range.end; ++token) {
      all.push_back({page.first_position + token, index, token});
    }
  }
  return all;
}

float& entry(const SelectorArgs& args, int64_t list, int64_t line, const Candidate& candidate) {
  return evidence_lines(args, list, candidate.page_index)[line * kPageTokens + candidate.token];
}

double log_sum_exp(const std::vector<double>& values) {
  if (values.empty()) return kMinusInfinity;
  const double highest = std::ranges::max(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - highest);
  return highest + std::log(sum);
}

double prior(const SelectorArgs& args, int32_t position, double squared_norm) {
  const double u = static_cast<double>(position - args.first_candidate) /
                   std::max(args.end_candidate - args.first_candidate - 1, 1);
  const double place = std::exp(-kPriorDecay * std::pow(u, kPriorShape)) *
                       std::pow(std::max(1 - u, kSelectorEpsilon), kPriorTail);
  return std::pow(place, kPriorWeight) /
         std::sqrt(std::max(std::sqrt(squared_norm), kSelectorEpsilon));
}

std::vector<double> suppress_neighbours(const SelectorOptions& options,
                                        const std::vector<Candidate>& candidates,
                                        const std::vector<double>& scores) {
  std::vector<double> lowered(scores.size());
  for (int64_t i = 0; i < std::ssize(scores); ++i) {
    double best = scores[i];
    const int64_t end = std::min(i + options.nms_radius + 1, std::ssize(scores));
    for (int64_t j = std::max<int64_t>(i - options.nms_radius, 0); j < end; ++j) {
      if (candidates[j].page_index == candidates[i].page_index) best = std::max(best, scores[j]);
    }
    lowered[i] = scores[i] - options.nms * (best - scores[i]);
  }
  return lowered;
}

using HeadScores = std::vector<std::vector<double>>;  // [KV head][candidate]

// One layer's scores, before exclusivity.
HeadScores score_layer(const SelectorArgs& args, DeviceSpan<const SelectorSums> all_sums,
                       const std::vector<Candidate>& candidates, int64_t layer) {
  HeadScores scores;
  for (int64_t list = layer * args.num_kv_heads; std::ssize(scores) < args.num_kv_heads; ++list) {
    const Mixture mixture = mixture_of(args, all_sums, list);
    std::vector<double> fused;
    for (const Candidate& candidate : candidates) {
      const double mixed = mixture.evidence * entry(args, list, 0, candidate) +
                           mixture.prior * entry(args, list, args.num_rows, candidate);
      fused.push_back(std::log(std::max(mixed, kLeastMixture)));
    }
    scores.push_back(suppress_neighbours(args.options, candidates, fused));
  }
  return scores;
}

double sum_over_heads(const SelectorOptions& options, const HeadScores& scores, size_t candidate) {
  std::vector<double> scaled(scores.size());
  for (size_t head = 0; head < scores.size(); ++head)
    scaled[head] = scores[head][candidate] / options.exclusivity_temperature;
  return log_sum_exp(scaled);
}

void push_heads_apart(const SelectorOptions& options, HeadScores& scores, size_t candidate,
                      double head_sum) {
  for (std::vector<double>& of_head : scores) {
    const double share = std::exp(of_head[candidate] / options.exclusivity_temperature - head_sum);
    of_head[candidate] += options.exclusivity * std::log(std::max(share, kSelectorEpsilon));
  }
}

// Leaves the `budget` best, in order of position.
void sort_and_cut(std::vector<RankedCandidate>& ranked, size_t budget) {
  std::ranges::sort(ranked, std::greater());
  ranked.resize(std::min(ranked.size(), budget));
  std::ranges::sort(ranked, {}, position_of);
}

void write_best(const SelectorArgs& args, const std::vector<Candidate>& candidates,
                const HeadScores& scores, int64_t layer, DeviceSpan<RankedCandidate> best) {
  for (int64_t head = 0; head < args.num_kv_heads; ++head) {
    std::vector<RankedCandidate> ranked(candidates.size());
    for (size_t c = 0; c < candidates.size(); ++c)
      ranked[c] = rank_candidate(static_cast<float>(scores[head][c]), candidates[c].position);
    sort_and_cut(ranked, args.budget);
    ranked.resize(args.budget, 0);
    std::ranges::copy(ranked, best.address() + (layer * args.num_kv_heads + head) * args.budget);
  }
}

}  // namespace

void PlainDevice::sum_logits(const SumLogitsArgs& call) {
  const auto& [args, lse] = call;
  const std::vector<Candidate> candidates = local_candidates(args);
  for (int64_t i = 0; i < lse.size(); ++i) {
    std::vector<double> logits(candidates.size());
    for (size_t c = 0; c < candidates.size(); ++c) {
      logits[c] = entry(args, i / args.num_rows, i % args.num_rows, candidates[c]);
    }
    lse.address()[i] = static_cast<float>(log_sum_exp(logits));
  }
}

void PlainDevice::weigh_candidates(const WeighArgs& call) {
  const auto& [args, all_lse, sums] = call;
  const double alpha = args.options.alpha;
  const std::vector<Candidate> candidates = local_candidates(args);
  for (int64_t list = 0; list < args.num_lists(); ++list) {
    SelectorSums total;
    for (const Candidate& candidate : candidates) {
      double mean = 0;
      for (int64_t row = 0; row < args.num_rows; ++row) {
        const double lse = total_lse(args, all_lse, list, row);
        mean += std::exp(alpha * (entry(args, list, row, candidate) - lse)) / args.num_rows;
      }
      const double f = std::pow(mean, 1 / alpha);
      const float squared_norm = entry(args, list, args.num_rows, candidate);
      const double r = args.options.has_prior() ? prior(args, candidate.position, squared_norm) : 0;
      entry(args, list, 0, candidate) = static_cast<float>(f);
      entry(args, list, args.num_rows, candidate) = static_cast<float>(r);
      total += {f, r, f * f, f * r, r * r};
    }
    sums.address()[list] = total;
  }
}

void PlainDevice::score_candidates(const ScoreArgs& call) {
  const auto& [args, all_sums, best] = call;
  const std::vector<Candidate> candidates = local_candidates(args);
  for (int64_t layer = 0; layer < args.num_layers; ++layer) {
    HeadScores scores = score_layer(args, all_sums, candidates, layer);
    for (size_t c = 0; c < candidates.size() && args.num_kv_heads >= kExclusivityMinHeads; ++c)
      push_heads_apart(args.options, scores, c, sum_over_heads(args.options, scores, c));
    write_best(args, candidates, scores, layer, best);
  }
}

void PlainDevice::sum_heads(const SumHeadsArgs& call) {
  const auto& [args, all_sums, head_sums] = call;
  const std::vector<Candidate> candidates = local_candidates(args);
  for (int64_t layer = 0; layer < args.num_layers; ++layer) {
    const HeadScores scores = score_layer(args, all_sums, candidates, layer);
    for (size_t c = 0; const Candidate& candidate : candidates) {
      for (int64_t head = 0; head < args.num_kv_heads; ++head)
        entry(args, layer * args.num_kv_heads + head, 0, candidate) =
            static_cast<float>(scores[head][c]);
      head_sums.address()[head_sum_index(args, layer, candidate.page_index, candidate.token)] =
          static_cast<float>(sum_over_heads(args.options, scores, c++));
    }
  }
}

void PlainDevice::score_apart(const ScoreApartArgs& call) {
  const SelectorArgs& args = call.selector;
  const std::vector<Candidate> candidates = local_candidates(args);
  std::vector<double> head_sums(call.num_blocks);
  for (int64_t layer = 0; layer < args.num_layers; ++layer) {
    HeadScores scores(args.num_kv_heads);
    for (size_t c = 0; const Candidate& candidate : candidates) {
      for (int64_t head = 0; head < args.num_kv_heads; ++head)
        scores[head].push_back(entry(args, layer * args.num_kv_heads + head, 0, candidate));
      const int64_t index = head_sum_index(args, layer, candidate.page_index, candidate.token);
      for (int block = 0; block < call.num_blocks; ++block)
        head_sums[block] = call.head_sum(block, index);
      push_heads_apart(args.options, scores, c++, log_sum_exp(head_sums));
    }
    write_best(args, candidates, scores, layer, call.best);
  }
}

void PlainDevice::pick_candidates(const PickArgs& args) {
  for (int64_t list = 0; list < args.num_lists; ++list) {
    std::vector<RankedCandidate> ranked;
    for (int64_t run = list; run * args.budget < args.best.size(); run += args.num_lists) {
      const RankedCandidate* begin = args.best.address() + run * args.budget;
      ranked.insert(ranked.end(), begin, begin + args.budget);
    }
    sort_and_cut(ranked, args.budget);
    std::ranges::copy(ranked, args.selected.address() + list * args.budget);
  }
}

}  // namespace sfi::cpu
