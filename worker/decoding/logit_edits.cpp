#include "worker/decoding/logit_edits.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

namespace sfi {

LogitEdits::LogitEdits(const Penalties& penalties, SharedEdits initial)
    : penalties_(penalties), initial_(std::move(initial)) {}

LogitEdit& LogitEdits::edit_of(Token token) {
  const auto place = std::ranges::lower_bound(edits_, token, {}, &LogitEdit::token);
  if (place != edits_.end() && place->token == token) return *place;
  const auto first = std::ranges::equal_range(*initial_, token, {}, &LogitEdit::token);
  return *edits_.insert(place, first.empty() ? LogitEdit{token} : first.front());
}

void LogitEdits::note_prompt(std::span<const Token> prompt) {
  if (penalties_.repetition == 1) return;
  std::vector<Token> tokens(prompt.begin(), prompt.end());
  std::ranges::sort(tokens);  // so that each new edit goes at the end
  for (const Token token : tokens) edit_of(token).repetition = penalties_.repetition;
}

void LogitEdits::ban(const BannedSequences& banned, std::span<const Token> prompt_tail) {
  if (banned.empty()) return;
  banned_ = &banned;
  last_tokens_.assign(prompt_tail.begin(), prompt_tail.end());
  for (const std::vector<Token>& tokens : banned) edit_of(tokens.back());
}

std::vector<LogitEdit> LogitEdits::edits() const {
  std::vector<LogitEdit> edits;
  std::ranges::set_union(edits_, *initial_, std::back_inserter(edits), {}, &LogitEdit::token,
                         &LogitEdit::token);
  if (banned_ == nullptr) return edits;
  for (const std::vector<Token>& tokens : *banned_) {
    if (tokens.size() - 1 <= last_tokens_.size() &&
        std::equal(tokens.rbegin() + 1, tokens.rend(), last_tokens_.rbegin())) {
      std::ranges::lower_bound(edits, tokens.back(), {}, &LogitEdit::token)->bias =
          -std::numeric_limits<float>::infinity();
    }
  }
  return edits;
}

void LogitEdits::note_generated(Token token) {
  if (banned_ != nullptr) {
    if (std::ssize(last_tokens_) >= kMaxBannedLength) last_tokens_.erase(last_tokens_.begin());
    last_tokens_.push_back(token);
  }
  if (penalties_ == Penalties{}) return;
  LogitEdit& edit = edit_of(token);
  edit.repetition = penalties_.repetition;
  edit.bias -= penalties_.frequency;
  if (penalties_.presence == 0 || std::ranges::binary_search(generated_, token)) return;
  generated_.insert(std::ranges::lower_bound(generated_, token), token);
  edit.bias -= penalties_.presence;
}

}  // namespace sfi
