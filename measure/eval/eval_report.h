#pragma once

#include "measure/eval/fidelity.h"
#include "measure/eval/task_run.h"

namespace sfi {

struct EvalReport {
  std::string model;
  int64_t context = 0;
  std::vector<Variant> variants;
  // By variant, or empty.
  std::vector<TaskScores> tasks;
  std::vector<Fidelity> answers, fidelity;

  std::string as_table() const;
  std::string as_json() const;
};

}  // namespace sfi
