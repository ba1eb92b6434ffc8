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

// Gumbel-max, as a race: each token's time is an exponential draw over its weight.
// `weights` may be `logits`.
Token draw(const SampleRow& row, std::span<const float> logits, Token best,
           std::span<float> weights) {
  const float highest = logits[best];
  for (size_t token = 0; token < logits.size(); ++token) {
    const float weight = std::exp((logits[token] - highest) / row.sampling.temperature);
    weights[token] = std::isnan(weight) ? 0 : weight;
  }
  const float least = least_weight(row.sampling, weights);
  const uint64_t stream = random_bits(row.sampling.seed, row.position);
  double shortest = std::numeric_limits<double>::max();
  Token winner = best;
  for (Token token = 0; token < std::ssize(weights); ++token) {
    if (weights[token] < least) continue;
    const double unit = random_unit(stream, token);
    if (1 - unit >= shortest * weights[token]) continue;  // the logarithm is larger still
    const double time = -std::log(unit) / weights[token];
    if (time < shortest) {
      shortest = time;
      winner = token;
    }
  }
  return winner;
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
    for (const LogitEdit& edit : std::span(args.edits.address() + row.first_edit, row.num_edits))
      room[edit.token] = edit.apply(room[edit.token]);
    if (row.first_mask_word >= 0) apply_mask(row, args.masks.address(), room);
    logits = room;
  }
  const Token best = most_likely(logits);
  return row.sampling.temperature > 0 ? draw(row, logits, best, room) : best;
}

void add_logprobs(std::span<const float> all_logits, int64_t num_tokens, int num_top,
                  Sampled& result) {
  const float highest = all_logits[most_likely(all_logits)];
  double sum = 0;
  for (const float logit : all_logits) sum += std::exp(logit - highest);
  const auto logprob = [&](Token token) {
    return static_cast<float>(all_logits[token] - highest - std::log(sum));
  };
  result.chosen.logprob = logprob(result.chosen.token);
  std::vector<Token> order(num_tokens);
  std::iota(order.begin(), order.end(), 0);
  result.num_top = static_cast<int32_t>(std::min<int64_t>(num_top, num_tokens));
  std::ranges::partial_sort(order, order.begin() + result.num_top, std::greater(),
                            [&](Token token) { return rank_candidate(all_logits[token], token); });
  for (int i = 0; i < result.num_top; ++i) result.top[i] = {order[i], logprob(order[i])};
}

}  // namespace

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
