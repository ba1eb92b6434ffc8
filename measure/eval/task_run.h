// Asks each variant the tasks' questions, as a chat's client would.
#pragma once

#include "measure/eval/eval.h"
#include "measure/eval/tasks.h"

namespace sfi {

struct TaskScore {
  int64_t num_asked = 0, num_right = 0;
};

struct TaskScores {
  std::array<TaskScore, kTaskNames.size()> by_task;
  std::array<TaskScore, 4> by_quarter;  // of the document, in which a question's first fact lies
  int64_t num_tokens = 0, num_slow_steps = 0;  // of the answers
};

// By variant. The others are asked only what `dense` got right.
std::vector<TaskScores> run_tasks(const EvalParts& parts);

}  // namespace sfi
