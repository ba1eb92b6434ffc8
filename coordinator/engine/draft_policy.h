#pragma once

#include "coordinator/engine/drafter.h"

namespace sfi {

// The usual source of drafts: as many fast steps as should give the most tokens a second, going by
// the steps' costs and by how many recent drafts were accepted. With none, the steps are those of
// dense mode.
class DraftPolicy : public Drafter {
 public:
  int32_t count_fast_drafts(const DraftCosts& costs, int32_t most) const override;
  void observe(int32_t num_drafted, int32_t num_accepted) override;

 private:
  // Both counts fade, so that a sequence that has stopped drafting tries again in time.
  double num_accepted_ = 0, num_rejected_ = 0;
};

}  // namespace sfi
