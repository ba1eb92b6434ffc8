// Arguments of sampling.
#pragma once

#include <cstdint>

#include "kernels/dense_ops.h"
#include "text/token.h"

namespace sfi {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr double kMaxTemperature = 100;

// The filters apply in this order, after the temperature: top_k, top_p, min_p. Tokens that tie
// with the last one kept are kept too.
struct Sampling {
  float temperature = 0;  // 0 is greedy
  float top_p = 1;
  float min_p = 0;
  int32_t top_k = 0;  // 0 keeps all
  uint64_t seed = 0;
  bool logprobs = false;
  int32_t num_top_logprobs = 0;
};

// A penalty or bias on one token, before the temperature. Each row edits a token at most once.
struct LogitEdit {
  Token token;
  float repetition = 1;  // divides a positive logit, and multiplies a negative one
  float bias = 0;

  constexpr float apply(float logit) const {
    return (logit > 0 ? logit / repetition : logit * repetition) + bias;
  }
  bool operator==(const LogitEdit&) const = default;
};

// Sampling uses the Gumbel-max trick, with noise that depends only on the seed, position and token.
struct SampleRow {
  Sampling sampling;
  int32_t position;
  Token given = -1;  // if not negative, this token is scored and nothing is sampled
  int32_t first_edit = 0, num_edits = 0;
  int32_t first_mask_word = -1;  // if not negative, only the tokens in that mask are sampled

  constexpr bool draws() const { return given < 0 && sampling.temperature > 0; }
  constexpr bool is_edited() const { return num_edits > 0 || first_mask_word >= 0; }
  constexpr bool allows(const uint32_t* masks, Token token) const {
    return first_mask_word < 0 || (masks[first_mask_word + token / 32] >> (token % 32) & 1) != 0;
  }
};

// The leader of the race that draws a token: see SampleRow.
struct RaceWinner {
  static constexpr double kNoTime = 1e300;

  Token token;
  double time = kNoTime;

  constexpr bool has_run() const { return time < kNoTime; }
};

struct TokenLogprob {
  Token token;
  float logprob;  // of the model's own distribution, before edits, temperature and filters
};

struct Sampled {
  TokenLogprob chosen;
  int32_t num_top;
  TokenLogprob top[kMaxTopLogprobs];  // not std::array, since device code writes it
};

struct SampleArgs {
  Rows logits;
  int64_t num_logits = 0;
  int64_t num_tokens = 0;  // higher ids count in log-probabilities, but are never sampled
  DeviceSpan<const SampleRow> rows;
  DeviceSpan<Sampled> results;
  DeviceSpan<const LogitEdit> edits;
  DeviceSpan<const uint32_t> masks;  // each has a bit for every token
};

}  // namespace sfi
