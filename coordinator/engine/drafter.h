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
  int32_t min_gap = 1;  // tokens between refreshes, unless a span's first draft is wrong
  int32_t max_drafts = 63;
};

struct SequenceText {
  std::span<const Token> prompt, answer;
};

// Each sequence in exact mode has its own Drafter on rank 0, called only on the engine's thread.
class Drafter {
 public:
  virtual ~Drafter() = default;
  // Called while planning a slow step: how many tokens should fast steps draft after it?
  virtual int32_t count_fast_drafts(const DraftCosts& costs) const = 0;
  // Called when the next slow step is due, with the fast steps' drafts, which it may change. The
  // step checks the resulting drafts, cut to the length that the sequence has room for.
  virtual void propose(const SequenceText& text, const DraftCosts& costs,
                       std::vector<Token>& drafts) = 0;
  // Called after each slow step that sampled a token, whether or not it had drafts.
  virtual void observe(int32_t num_drafted, int32_t num_accepted) = 0;
  // If true, drafts count as context, and each step selects a new support from its last row.
  virtual bool is_always_right() const { return false; }
};

using MakeDrafter = std::function<std::unique_ptr<Drafter>()>;

}  // namespace sfi
