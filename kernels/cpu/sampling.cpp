#include "kernels/cpu/sampling.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "common/random.h"
#include "kernels/cpu/plain_device.h"
#include "kernels/cpu/row_math.h"

namespace sfi::cpu {
namespace {

// The least weight that passes the filters. The largest of `weights` is 1.
float least_weight(const Sampling& sampling, std::span<const float> weights) {
  float least = 0;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(weights)) {
    std::vector<float> order(weights.begin(), weights.end());
    std::ranges::nth_element(order, order.begin() + sampling.top_k - 1, std::greater());
    least = order[sampling.top_k - 1];
  }
  if (sampling.top_p < 1) {
    double total = 0;
    for (const float weight : weights) total += weight >= least ? weight : 0;
    // All the weights below this add up to less than what top_p leaves out, so need no sorting.
    const double negligible = (1 - sampling.top_p) * total / static_cast<double>(weights.size());
    std::vector<float> order;
    std::ranges::copy_if(weights, std::back_inserter(order),
                         [&](float weight) { return weight >= least && weight >= negligible; });
    std::ranges::sort(order, std::greater());
    double kept = 0;
    for (const float weight : order) {
      least = weight;
      kept += weight;
      if (kept >= sampling.top_p * total) break;
    }
  }
  return std::max(least, sampling.min_p);
}

// Most words of a mask allow all of their tokens or none.
void apply_mask(const SampleRow& row, const uint32_t* masks, std::span<float> logits) {
  for (Token first = 0; first < std::ssize(logits); first += 32) {
    const uint32_t word = masks[row.first_mask_word + first / 32];
    const auto end = static_cast<Token>(std::min<int64_t>(first + 32, std::ssize(logits)));
    if (word == 0) {
      std::fill(logits.begin() + first, logits.begin() + end, kMinusInfinity);
    } else if (word != UINT32_MAX) {
      for (Token token = first; token < end; ++token)
        logits[token] = row.allows(masks, token) ? logits[token] : kMinusInfinity;
    }
  }
}

Token choose(const SampleArgs& args, const SampleRow& row, std::span<const float> logits,
             Scratch& scratch) {
  const std::span<float> room(scratch.get(std::ssize(logits)), logits.size());
  if (row.is_edited()) {
    std::ranges::copy(logits, room.begin());
    edit_logits(row, args.edits.address(), args.masks.address(), 0, room);
    logits = room;
  }
  const Token best = most_likely(logits);
  if (!row.draws()) return best;
  weigh_logits(logits, logits[best], row.sampling.temperature, room);
  return run_race(row, 0, room, least_weight(row.sampling, room), {best}).token;
}

void add_logprobs(std::span<const float> all_logits, int64_t num_tokens, int num_top,
                  Sampled& result) {
  const double lse = log_normaliser(all_logits);
  result.chosen.logprob = static_cast<float>(all_logits[result.chosen.token] - lse);
  result.num_top = find_likeliest(all_logits.first(num_tokens), num_top, result.top);
  for (TokenLogprob& each : std::span(result.top, result.num_top))
    each.logprob = static_cast<float>(each.logprob - lse);
}

}  // namespace

Token most_likely(std::span<const float> logits) {
  Token best = 0;
  float highest = kMinusInfinity;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > highest) [[unlikely]] {
      highest = logits[token];
      best = token;
    }
  }
  return best;
}

double log_normaliser(std::span<const float> logits) {
  const float highest = std::max(logits[most_likely(logits)], std::numeric_limits<float>::lowest());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - highest);
  return highest + std::log(sum);
}

int32_t find_likeliest(std::span<const float> logits, int32_t count, TokenLogprob* top) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  count = static_cast<int32_t>(std::min<int64_t>(count, std::ssize(logits)));
  std::ranges::partial_sort(order, order.begin() + count, std::greater(),
                            [&](Token token) { return rank_candidate(logits[token], token); });
  for (int i = 0; i < count; ++i) top[i] = {order[i], logits[order[i]]};
  return count;
}

void weigh_logits(std::span<const float> logits, float highest, float temperature,
                  std::span<float> weights) {
  for (size_t token = 0; token < logits.size(); ++token) {
    const float weight = std::exp((logits[token] - highest) / temperature);
    weights[token] = std::isnan(weight) ? 0 : weight;
  }
}

void edit_logits(const SampleRow& row, const LogitEdit* edits, const uint32_t* masks, Token first,
                 std::span<float> logits) {
  for (const LogitEdit& edit : std::span(edits + row.first_edit, row.num_edits)) {
    const Token index = edit.token - first;
    if (index >= 0 && index < std::ssize(logits)) logits[index] = edit.apply(logits[index]);
  }
  if (row.first_mask_word >= 0 && !logits.empty()) apply_mask(row, masks + first / 32, logits);
}

// Gumbel-max, as a race: each token's time is an exponential draw over its weight.
RaceWinner run_race(const SampleRow& row, Token first, std::span<const float> weights, float least,
                    RaceWinner winner) {
  const uint64_t stream = random_bits(row.sampling.seed, row.position);
  for (Token index = 0; index < std::ssize(weights); ++index) {
    if (weights[index] < least) continue;
    const double unit = random_unit(stream, first + index);
    if (1 - unit >= winner.time * weights[index]) continue;  // the logarithm is larger still
    const double time = -std::log(unit) / weights[index];
    if (time < winner.time) winner = {first + index, time};
  }
  return winner;
}

void PlainDevice::sample(const SampleArgs& args) {
  threads_.for_each(args.logits.count, [&](int64_t index, Scratch& scratch) {
    const SampleRow& row = args.rows.address()[index];
    const std::span<const float> all_logits(row_of(args.logits, index), args.num_logits);
    const std::span<const float> logits = all_logits.first(args.num_tokens);
    Sampled result{{row.given >= 0 ? row.given : choose(args, row, logits, scratch), 0}};
    if (row.sampling.logprobs) {
      add_logprobs(all_logits, args.num_tokens, row.sampling.num_top_logprobs, result);
    }
    args.results.address()[index] = result;
  });
}

}  // namespace sfi::cpu
