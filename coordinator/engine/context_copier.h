#pragma once

#include <array>

#include "coordinator/engine/drafter.h"

namespace sfi {

// Makes drafts without the model (prompt lookup decoding): it finds the longest earlier match of
// the text's end, and copies what followed it. It takes at most 24 bytes for each token.
class ContextCopier {
 public:
  // Indexes the tokens that are new since the last call, and finds the match.
  void catch_up(const SequenceText& text);
  // The chance that the draft at `index` is right if those before it are, or 0 with no match.
  double chance(int32_t index) const;
  std::vector<Token> drafts(int32_t count) const;

 private:
  struct Tally {
    double num_right = 0, num_tried = 0;
  };

  size_t slot_of(int32_t end) const;
  void index_until(int32_t end);
  void find_match();
  void add_generated(Token token);

  std::vector<Token> tokens_;
  // A hash table of where each run of three tokens ends. `latest_` has the last such place for each
  // slot, and `earlier_` links each place to the one before it. 0 ends a chain.
  std::vector<int32_t> latest_, earlier_;
  int32_t match_end_ = 0, match_length_ = 0;
  // By the match's length. Every token shows whether a copy would have been right, so these are
  // learned without spending a step on drafts.
  std::array<Tally, 6> tallies_{};
};

}  // namespace sfi
