#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/sampling_ops.h"
#include "model/generation_config.h"

namespace sfi {

// As in vLLM, `presence` and `frequency` count only generated tokens, and `repetition` counts the
// prompt's tokens too.
struct Penalties {
  float presence = 0;
  float frequency = 0;
  float repetition = 1;

  bool operator==(const Penalties&) const = default;
};

// What the penalties, biases and bans do to one sequence's logits, kept up to date token by token.
class LogitEdits {
 public:
  // `initial` must have at most one edit for each token.
  explicit LogitEdits(const Penalties& penalties, std::span<const LogitEdit> initial = {});

  void add_bias(Token token, float bias) { edit_of(token).bias += bias; }
  void note_prompt(std::span<const Token> prompt);
  void note_generated(Token token);
  // `banned` must outlive this. `prompt_tail` is the prompt's last tokens.
  void ban(const BannedSequences& banned, std::span<const Token> prompt_tail);

  // The edits to apply when sampling the next token.
  std::vector<LogitEdit> edits() const;

 private:
  struct Entry {
    size_t index;
    bool generated = false;
  };

  Entry& entry_of(Token token);
  LogitEdit& edit_of(Token token) { return edits_[entry_of(token).index]; }

  Penalties penalties_;
  std::vector<LogitEdit> edits_;
  std::unordered_map<Token, Entry> entries_;
  const BannedSequences* banned_ = nullptr;
  std::vector<Token> last_tokens_;  // recent tokens, to match against `banned_`
};

}  // namespace sfi
