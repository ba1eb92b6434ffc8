// Where exact mode's drafts come from. This is speculative decoding: a slow step checks every
// draft, so drafts change a sequence's speed and never its output.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "text/token.h"

namespace sfi {

// One sequence's share of the time of each kind of step.
struct DraftCosts {
  double fast_seconds = 0;
  double refresh_seconds = 0;
  std::function<double(int32_t num_rows)> slow_seconds;
  int32_t min_gap = 1;  // tokens that a refresh lasts, unless a span's first draft is wrong
};

struct SequenceText {
  std::span<const Token> prompt, answer;
};

// Each sequence in exact mode has one, on rank 0. The engine's thread calls it.
class Drafter {
 public:
  virtual ~Drafter() = default;
  // As a slow step is planned: how many tokens fast steps should draft after it, up to `most`.
  virtual int32_t count_fast_drafts(const DraftCosts& costs, int32_t most) const = 0;
  // When the next slow step is due. `drafts` holds what the fast steps made. The step checks what
  // this call leaves there, cut to the length that the sequence has room for.
  virtual void propose(const SequenceText& /*text*/, std::vector<Token>& /*drafts*/) {}
  // After each slow step, whether or not it had drafts.
  virtual void observe(int32_t num_drafted, int32_t num_accepted) = 0;
  // If so, the drafts count as context, and each step selects a new support from its last row.
  virtual bool is_always_right() const { return false; }
};

using MakeDrafter = std::function<std::unique_ptr<Drafter>()>;

}  // namespace sfi
