#pragma once

#include <optional>

#include "coordinator/engine/context_copier.h"

namespace sfi {

// The usual source of drafts. For each slow step it chooses between drafts copied from the context,
// fast steps' drafts and none, and how many, so as to get the most tokens a second. With none, the
// step is that of dense mode.
class DraftPolicy : public Drafter {
 public:
  int32_t count_fast_drafts(const DraftCosts& costs) const override;
  void propose(const SequenceText& text, const DraftCosts& costs,
               std::vector<Token>& drafts) override;
  void observe(int32_t num_drafted, int32_t num_accepted) override;

 private:
  struct Choice {
    int32_t count;
    double tokens_per_second;
  };
  // Of the fast drafts that await their check, in dense steps.
  struct SpanCost {
    double steps, refresh;
    int32_t min_gap;
  };

  Choice choose_copies(const DraftCosts& costs) const;

  ContextCopier copier_;
  std::optional<SpanCost> fast_span_;
  // Of fast steps' drafts. Both counts fade, so that a sequence that has stopped tries again in
  // time.
  double num_accepted_ = 0, num_rejected_ = 0;
  // How many dense steps' time fast drafts may still waste. They earn more by saving time, and each
  // token adds a little, which bounds what a sequence loses when they are always wrong.
  double credit_ = 0;
};

}  // namespace sfi
