// Sampling when each member of a group has the logits of its own part of the vocabulary. It gives
// the token that `sample` would, and the members exchange only small summaries between its stages.
#pragma once

#include <bit>

#include "kernels/sampling_ops.h"

namespace sfi {

// One member's offer for a row. The token with the highest merit on any member is the sample.
struct ShareSample {
  double merit;  // minus infinity if the member has no token to offer
  Token token;
  // The rest is before the edits, and is set only for a row that wants log-probabilities.
  float logit, lse;
  int32_t num_top;
  TokenLogprob top[kMaxTopLogprobs];  // with logits in place of log-probabilities
};

// The search for the least weight that passes top_k, and then top_p. The bits of a weight order as
// the weight does, so each filter settles them a byte at a time, in one pass for each byte.
struct Cutoff {
  using Mass = unsigned long long;  // the type that CUDA adds atomically

  static constexpr int kBins = 256;
  static constexpr int kFilterPasses = 4;
  // Weights are at most 1 and are added as integers, so their sum does not depend on the order.
  static constexpr float kMassOfOne = 0x1p40F;

  uint32_t least = 0;   // from the filters that have ended
  uint32_t prefix = 0;  // the bytes that the present filter has settled
  Mass wanted = 0;      // of the tokens with that prefix

  static constexpr bool is_top_k(int pass) { return pass < kFilterPasses; }
  static constexpr int shift_of(int pass) { return 24 - 8 * (pass % kFilterPasses); }
  static constexpr bool takes_pass(const SampleRow& row, int pass) {
    return row.draws() && (is_top_k(pass) ? row.sampling.top_k > 0 : row.sampling.top_p < 1);
  }
  static constexpr Mass mass_of(float weight, int pass) {
    return is_top_k(pass) ? 1 : static_cast<Mass>(weight * kMassOfOne);
  }

  // Negative if the pass does not count this weight.
  constexpr int bin_of(float weight, int pass) const {
    const auto bits = std::bit_cast<uint32_t>(weight);
    const int shift = shift_of(pass);
    if ((bits ^ prefix) >> shift >= kBins || bits == 0 || bits < least) return -1;
    return static_cast<int>(bits >> shift) % kBins;
  }

  // `bins` holds the sums of all members' counts.
  constexpr void narrow(const Sampling& sampling, int pass, const Mass* bins) {
    if (pass % kFilterPasses == 0) {
      Mass total = 0;
      for (int bin = 0; bin < kBins; ++bin) total += bins[bin];
      wanted = is_top_k(pass) ? sampling.top_k
                              : static_cast<Mass>(sampling.top_p * static_cast<double>(total));
      if (wanted == 0) wanted = 1;
    }
    uint32_t bin = kBins - 1;
    for (; bin > 0 && bins[bin] < wanted; --bin) wanted -= bins[bin];
    prefix |= bin << shift_of(pass);
    if (shift_of(pass) > 0) return;
    if (prefix > least) least = prefix;
    prefix = 0;
  }
};

enum class SampleStage : uint8_t {
  survey,  // offers the likeliest token, or the given one; then the members exchange `samples`
  // The others are only for rows that draw.
  weigh,   // writes `weights`, relative to the likeliest token of all members
  count,   // writes this member's `bins` for a pass; then the members exchange those
  narrow,  // moves `cutoffs` on by that pass
  draw,    // offers the winner among the tokens that pass; then the members exchange `samples`
};

struct SampleShareArgs {
  SampleStage stage = SampleStage::survey;
  int32_t pass = 0;
  int32_t member = 0;
  Rows logits;             // of the tokens from `first_token` on; the stride is their number
  Token first_token = 0;   // a multiple of 32
  int32_t num_tokens = 0;  // of those, the ones that may be sampled
  DeviceSpan<const SampleRow> rows;
  DeviceSpan<const LogitEdit> edits;
  DeviceSpan<const uint32_t> masks;
  DeviceSpan<float> weights;        // shaped like `logits`; the survey leaves edited logits here
  DeviceSpan<Cutoff> cutoffs;       // [rows]
  DeviceSpan<ShareSample> samples;  // [members][rows]
  DeviceSpan<Cutoff::Mass> bins;    // [members][rows][kBins]

  constexpr int64_t num_members() const { return samples.size() / logits.count; }
  constexpr ShareSample& sample_of(int64_t of_member, int64_t row) const {
    return samples.address()[of_member * logits.count + row];
  }
  constexpr Cutoff::Mass* bins_of(int64_t of_member, int64_t row) const {
    return bins.address() + (of_member * logits.count + row) * Cutoff::kBins;
  }
  constexpr float* weights_of(int64_t row) const { return weights.address() + row * logits.stride; }
  constexpr bool has_token(Token token) const {
    return token >= first_token && token - first_token < num_tokens;
  }
  // The member with the best offer. A tie goes to the first, which has the lower token.
  constexpr int64_t best_member(int64_t row) const {
    int64_t best = 0;
    for (int64_t other = 1; other < num_members(); ++other) {
      if (sample_of(other, row).merit > sample_of(best, row).merit) best = other;
    }
    return best;
  }
};

}  // namespace sfi
