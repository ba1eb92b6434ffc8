// Where in the prompt a slow step's support lies, for requests that ask.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "kernels/selector_ops.h"

namespace sfi {

inline constexpr int32_t kMaxSupportBins = 256;

// Equal parts of a prompt, to within a token.
struct SupportBins {
  int32_t count = 0;  // no more than the tokens; 0 asks for no histogram
  int32_t num_tokens = 0;

  int32_t bin_of(int32_t position) const {
    return static_cast<int32_t>(int64_t{position} * count / num_tokens);
  }
  // The first position of a bin, or the end of the last.
  int32_t edge(int32_t bin) const;
};

// Each list votes for its best few candidates, by the square of their share of its scores, so the
// few heads that read one place outweigh the many that skim. Tokens that very many lists vote for
// are attention sinks, which are the same whatever the model is saying, and are left out.
class SupportHistogram {
 public:
  explicit SupportHistogram(const SupportBins& bins) : bins_(bins) {}

  // `best` is [lists][budget].
  void add(std::span<const RankedCandidate> best, int32_t budget);
  // Each bin's share of the votes since the last call; what is missing from 1 lay in the answer.
  // Empty if there were none.
  std::vector<float> take();

 private:
  struct Votes {
    double weight = 0;
    int64_t num_lists = 0;
  };

  SupportBins bins_;
  std::map<int32_t, Votes> votes_;  // by position
  int64_t num_lists_ = 0;
};

}  // namespace sfi
