// generation_config.json: how a checkpoint's authors want it to be decoded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/json.h"
#include "text/token.h"

namespace sfi {

inline constexpr int64_t kMaxBannedLength = 64;  // tokens in a banned sequence

// The last token of each is never generated just after the others. None is empty.
using BannedSequences = std::vector<std::vector<Token>>;

struct GenerationConfig {
  std::vector<Token> end_tokens;
  BannedSequences banned;

  // A request may override the rest. Absent keys leave OpenAI's defaults.
  double temperature = 1;
  double top_p = 1;
  int64_t top_k = 0;
  double min_p = 0;
  double repetition_penalty = 1;
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> max_length;  // with the prompt; only without `max_new_tokens`
  std::vector<std::string> stops;
};

// Refuses, by name, a key that would change transformers' output and that we cannot obey.
GenerationConfig read_generation_config(const JsonField& config);

// `eos_token_id`, which config.json has too.
std::vector<Token> read_end_tokens(const JsonField& config);

}  // namespace sfi
