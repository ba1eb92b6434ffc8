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
  // These three are set in a choice's last delta.
  const char* finish_reason = nullptr;
  std::string met_stop;  // the stop string that ended it, if one did
  int64_t num_reasoning_tokens = 0;

  bool has_text() const { return !text.empty() || !reasoning.empty() || !calls.empty(); }

  void append(const Delta& more) {
    text += more.text;
    reasoning += more.reasoning;
    for (const ToolCall& call : more.calls) append(call);
    scores.insert(scores.end(), more.scores.begin(), more.scores.end());
    finish_reason = more.finish_reason;
    met_stop = more.met_stop;
    num_reasoning_tokens = more.num_reasoning_tokens;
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
