#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "coordinator/engine/drafter.h"

namespace sfi {

// Makes drafts without the model (prompt lookup decoding): it finds the longest earlier match of
// the text's end, and copies what followed it. It takes at most 24 bytes for each token.
//
// A copy is seldom perfect: a model joins wrapped lines, or renames a variable. So after a long
// match breaks, the copier looks for the text to go on just past the break. It also learns at which
// tokens of the source that happens, so that spans end before them.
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

    void add(bool is_right);
    // `usual` is the chance before any try, and counts as `weight` tries.
    double chance(double usual, double weight) const {
      return (num_right + weight * usual) / (num_tried + weight);
    }
  };
  struct Match {
    int32_t next = 0;    // the place of the token to copy next
    int32_t length = 0;  // of the text's end that it repeats
    bool is_resumed = false;

    // Both are for the draft at `index`. A resumed match soon counts as the long one that it was.
    int32_t worth(int32_t index = 0) const;  // as a length
    size_t kind(int32_t index = 0) const;    // in `tallies_`
  };
  // Where a long match broke, in its source and in the text.
  struct Break {
    int32_t source, text;
  };

  size_t slot_of(int32_t end) const;
  void index_until(int32_t end);
  int32_t match_length(int32_t end) const;
  void resume();
  void find_match();
  void add_generated(Token token);
  Token draft(int32_t index) const;

  std::vector<Token> tokens_;
  // A hash table of where each run of three tokens ends. `latest_` has the last such place for each
  // slot, and `earlier_` links each place to the one before it. 0 ends a chain.
  std::vector<int32_t> latest_, earlier_;
  std::optional<Match> match_;
  std::optional<Break> break_;
  // Every token shows whether a copy would have been right, so these are learned without spending a
  // step on drafts. The second has the source's tokens at which a long match has broken.
  std::array<Tally, 8> tallies_{};
  std::unordered_map<Token, Tally> breakers_;
};

}  // namespace sfi
