#include "coordinator/grammars/grammar_drafter.h"

#include "common/utf8.h"

namespace sfi {

// The last token is left out, since the model's would often reach past the forced text.
std::vector<Token> GrammarDrafter::forced_tokens() {
  const std::string forced = matcher_.forced_text();
  if (!is_utf8(forced)) return {};
  std::vector<Token> tokens = tokenizer_.encode(forced, {.add_special_tokens = false});
  if (!tokens.empty()) tokens.pop_back();
  return tokens;
}

void GrammarDrafter::propose(const SequenceText& text, const DraftCosts& costs,
                             std::vector<Token>& drafts) {
  usual_.propose(text, costs, drafts);
  num_usual_ = static_cast<int32_t>(drafts.size());
  if (text.answer.size() < num_matched_) return;  // a replay, after an eviction
  while (num_matched_ < text.answer.size()) matcher_.accept(text.answer[num_matched_++]);
  const auto is_allowed = [&](Token token) { return matcher_.accept_draft(token); };
  drafts.erase(std::ranges::find_if_not(drafts, is_allowed), drafts.end());
  num_usual_ = static_cast<int32_t>(drafts.size());
  std::ranges::copy(forced_tokens(), std::back_inserter(drafts));
  matcher_.forget_drafts();
}

void GrammarDrafter::observe(int32_t num_drafted, int32_t num_accepted) {
  usual_.observe(std::min(num_drafted, num_usual_), std::min(num_accepted, num_usual_));
}

}  // namespace sfi
