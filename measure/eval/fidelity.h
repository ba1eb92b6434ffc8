// Feeds the same tokens through each variant, and compares what they predict.
#pragma once

#include "measure/eval/eval.h"

namespace sfi {

// Sums over some tokens.
struct Distance {
  int64_t num_tokens = 0;
  double kl = 0;  // from dense, in nats
  int64_t num_agreeing = 0;
  double surprise = 0;  // at the text's token, in nats

  Distance& operator+=(const Distance& other) {
    return *this = {num_tokens + other.num_tokens, kl + other.kl, num_agreeing + other.num_agreeing,
                    surprise + other.surprise};
  }
};

struct Mean {
  double sum = 0;
  int64_t count = 0;
};

// Tokens are grouped by the steps since the last slow one: 0, up to 4, up to 16, up to 64, and
// more.
inline constexpr std::array<int32_t, 5> kAges{0, 4, 16, 64, INT32_MAX};

struct Fidelity {
  std::vector<Distance> passages;  // far enough apart to count as independent
  std::array<Distance, kAges.size()> by_age;
  std::array<Mean, kAges.size()> kept_mass;  // of dense attention; empty for `dense`
};

// Refuses sizes that the context or the text cannot give.
void check_fidelity(const EvalParts& parts);

// Both are by variant. The first feeds the text's own continuation, and the second dense
// attention's answers to requests about the text.
std::vector<Fidelity> measure_fidelity(const EvalParts& parts);
std::vector<Fidelity> measure_answers(const EvalParts& parts);

}  // namespace sfi
