// Where in the prompt a slow step's support lies, for requests that ask.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "comm/group.h"
#include "kernels/selector_ops.h"

namespace sfi {

inline constexpr int32_t kMaxSupportBins = 256;

// Divides a prompt into bins whose sizes differ by at most one token.
struct SupportBins {
  int32_t count = 0;  // at most `num_tokens`; 0 means no histogram
  int32_t num_tokens = 0;

  int32_t bin_of(int32_t position) const {
    return static_cast<int32_t>(int64_t{position} * count / num_tokens);
  }
  // The first position of a bin, or the end of the last.
  int32_t edge(int32_t bin) const;
};

// Each list (a layer and KV head) votes for its best few candidates, weighted by the square of
// their share of its scores, so the few heads that focus on one place outweigh the many that spread
// out. Tokens that very many lists vote for are attention sinks, and are left out.
class SupportHistogram {
 public:
  explicit SupportHistogram(const SupportBins& bins) : bins_(bins) {}

  // `best` is [lists][budget].
  void add(std::span<const RankedCandidate> best, int32_t budget);
  // Returns each bin's share of the votes since the last call, or nothing if there were none. The
  // shares add up to less than 1 when some votes went to the generated text. Every member
  // calls it, and gets the result for the lists of all.
  std::vector<float> take(Group& group);

 private:
  struct Votes {
    int32_t position = 0;
    double weight = 0;
    int64_t num_lists = 0;
  };

  struct Ballot {
    int64_t num_lists = 0;
    std::vector<Votes> votes;
  };

  SupportBins bins_;
  std::map<int32_t, Votes> votes_;  // by position
  int64_t num_lists_ = 0;
};

}  // namespace sfi
