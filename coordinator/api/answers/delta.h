#pragma once

#include <string>
#include <vector>

#include "kernels/sampling_ops.h"

namespace sfi {

// A tool call, or more of its arguments.
struct ToolCall {
  int64_t index = 0;
  std::string id, name;  // set only in a call's first piece
  std::string arguments;
};

struct ScoredToken {
  Sampled sampled;
  int64_t text_offset = 0;  // in characters
  bool has_score = true;    // an echoed prompt's first token has none
};

// Some of one choice's output, or all of it.
struct Delta {
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::vector<ScoredToken> scores;
  const char* finish_reason = nullptr;

  bool has_text() const { return !text.empty() || !reasoning.empty() || !calls.empty(); }

  void append(const Delta& more) {
    text += more.text;
    reasoning += more.reasoning;
    for (const ToolCall& call : more.calls) append(call);
    scores.insert(scores.end(), more.scores.begin(), more.scores.end());
    finish_reason = more.finish_reason;
  }

  void append(const ToolCall& call) {
    if (calls.empty() || calls.back().index != call.index) {
      calls.push_back(call);
    } else {
      calls.back().arguments += call.arguments;
    }
  }
};

}  // namespace sfi
