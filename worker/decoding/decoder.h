#pragma once

#include <optional>

#include "text/grammar/grammar.h"
#include "worker/decoding/trigger.h"
#include "worker/forward.h"
#include "worker/plan.h"

namespace sfi {

// What one sequence has generated, and which step it takes next. Every member of the decoding
// rank's group has one, and they stay the same because they take the same samples.
class Decoder {
 public:
  Decoder(const Admission& admission, SharedEdits edits, const Vocabulary& vocabulary,
          const Grammar* grammar, Group& group);

  bool takes_fast_step() const { return takes_fast_step_; }
  // The next fast step's input.
  Token next_token() const { return next_token_; }
  int32_t next_position() const { return next_position_; }
  // Whether a fast step has drafted since the last slow step.
  bool has_drafted() const { return num_drafted_ > 0; }

  // Append this sequence's sampling requests to `input`: one for a fast step, and for a slow step
  // one plus one for each draft.
  void add_fast_sample(Forward::Input& input);
  void add_slow_samples(const Span& span, std::span<const Token> drafts, Forward::Input& input);

  // Turn a step's samples into tokens. Exact mode is speculative decoding: a fast step only drafts,
  // and a slow step accepts drafts up to the first mismatch and then adds a token of its own.
  GeneratedToken take_fast(const Sampled& sampled, bool drops_context);
  std::vector<GeneratedToken> take_slow(const Span& span, std::span<const Token> drafts,
                                        std::span<const Sampled> sampled);

 private:
  bool is_exact() const { return settings_.options.mode == Mode::exact; }
  bool ends(Token token) const;

  void add_sample(int32_t position, size_t num_ahead, const LogitEdits& edits,
                  Forward::Input& input);
  GeneratedToken generate(const Sampled& sampled, int32_t position, bool slow);
  GeneratedToken draft(const Sampled& sampled);
  void move_on(GeneratedToken& token, bool next_is_slow);

  SequenceId id_;
  SequenceSettings settings_;
  std::vector<Token> replayed_;
  const Vocabulary* vocabulary_;
  Group* group_;  // a matcher may run out of time on one member alone, so its answers are shared

  LogitEdits edits_;
  std::optional<GrammarMatcher> matcher_;
  Trigger trigger_;
  int32_t num_generated_ = 0;
  Token next_token_ = 0;
  int32_t next_position_ = 0;
  bool takes_fast_step_ = false;

  int32_t num_drafted_ = 0, drafts_wanted_ = 0;  // by fast steps, since the last slow step
  std::optional<LogitEdits> draft_edits_;        // `edits_` as if the drafts were accepted
};

}  // namespace sfi
