#include "worker/decoding/logit_edits.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace sfi {

LogitEdits::LogitEdits(const Penalties& penalties, std::span<const LogitEdit> initial)
    : penalties_(penalties) {
  for (const LogitEdit& edit : initial) edit_of(edit.token) = edit;
}

LogitEdits::Entry& LogitEdits::entry_of(Token token) {
  const auto [found, is_new] = entries_.try_emplace(token, Entry{edits_.size()});
  if (is_new) edits_.push_back({token});
  return found->second;
}

void LogitEdits::note_prompt(std::span<const Token> prompt) {
  if (penalties_.repetition == 1) return;
  for (const Token token : prompt) edit_of(token).repetition = penalties_.repetition;
}

void LogitEdits::ban(const BannedSequences& banned, std::span<const Token> prompt_tail) {
  if (banned.empty()) return;
  banned_ = &banned;
  last_tokens_.assign(prompt_tail.begin(), prompt_tail.end());
  for (const std::vector<Token>& tokens : banned) entry_of(tokens.back());
}

std::vector<LogitEdit> LogitEdits::edits() const {
  std::vector<LogitEdit> edits = edits_;
  if (banned_ == nullptr) return edits;
  for (const std::vector<Token>& tokens : *banned_) {
    if (tokens.size() - 1 <= last_tokens_.size() &&
        std::equal(tokens.rbegin() + 1, tokens.rend(), last_tokens_.rbegin())) {
      edits[entries_.at(tokens.back()).index].bias = -std::numeric_limits<float>::infinity();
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
  Entry& entry = entry_of(token);
  LogitEdit& edit = edits_[entry.index];
  edit.repetition = penalties_.repetition;
  edit.bias -= penalties_.frequency;
  if (!std::exchange(entry.generated, true)) edit.bias -= penalties_.presence;
}

}  // namespace sfi
