#pragma once

#include "coordinator/engine/draft_policy.h"
#include "text/grammar/grammar.h"

namespace sfi {

// The usual drafts, less those that the grammar rules out, and then the text that it forces.
class GrammarDrafter : public Drafter {
 public:
  GrammarDrafter(const Grammar& grammar, const Tokenizer& tokenizer)
      : matcher_(grammar), tokenizer_(tokenizer) {}

  int32_t count_fast_drafts(const DraftCosts& costs) const override {
    return usual_.count_fast_drafts(costs);
  }
  void propose(const SequenceText& text, const DraftCosts& costs,
               std::vector<Token>& drafts) override;
  void observe(int32_t num_drafted, int32_t num_accepted) override;

 private:
  std::vector<Token> forced_tokens();

  DraftPolicy usual_;
  GrammarMatcher matcher_;
  const Tokenizer& tokenizer_;
  size_t num_matched_ = 0;  // of the answer's tokens
  int32_t num_usual_ = 0;   // of the last drafts
};

}  // namespace sfi
