#pragma once

#include <memory>
#include <span>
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

// In order of token. A request's choices start from the same list.
using SharedEdits = std::shared_ptr<const std::vector<LogitEdit>>;

// What the penalties, biases and bans do to one sequence's logits, kept up to date token by token.
class LogitEdits {
 public:
  // `initial` is what `edits` gave for the first token.
  explicit LogitEdits(const Penalties& penalties,
                      SharedEdits initial = std::make_shared<std::vector<LogitEdit>>());

  void add_bias(Token token, float bias) { edit_of(token).bias += bias; }
  void note_prompt(std::span<const Token> prompt);
  void note_generated(Token token);
  // `banned` must outlive this. `prompt_tail` is the prompt's last tokens.
  void ban(const BannedSequences& banned, std::span<const Token> prompt_tail);

  // The edits to apply when sampling the next token, in order of token.
  std::vector<LogitEdit> edits() const;

 private:
  LogitEdit& edit_of(Token token);

  Penalties penalties_;
  SharedEdits initial_;
  std::vector<LogitEdit> edits_;  // in order of token; they replace those of `initial_`
  std::vector<Token> generated_;  // sorted; only under a presence penalty
  const BannedSequences* banned_ = nullptr;
  std::vector<Token> last_tokens_;  // recent tokens, to match against `banned_`
};

}  // namespace sfi
