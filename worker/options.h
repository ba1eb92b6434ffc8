// The options of Slow-Fast Inference, which each request may set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/json.h"
#include "kernels/selector_ops.h"

namespace sfi {

enum class Mode : uint8_t { sfi, dense, exact };

std::string_view mode_name(Mode mode);

// Throws InputError naming `field`.
Mode parse_mode(const std::string& name, const std::string& field);

// This many rows reach back past a chat template's closing tokens, into the user's question.
inline constexpr int32_t kUsualPromptRows = 32;

struct SfiOptions {
  Mode mode = Mode::exact;
  int32_t sink = 4;
  int32_t recent = 256;
  int32_t budget = 2048;
  int32_t recall = 512;
  int32_t min_gap = 16;
  int32_t max_gap = 64;
  int32_t prompt_rows = 2;
  bool has_own_prompt_rows = false;  // if false, fit_prompt_rows chooses `prompt_rows`
  bool has_own_budget = false;       // if false, the engine may raise `budget` in exact mode
  bool has_own_recall = false;       // if false, fit_recall chooses `recall`
  SelectorOptions selector;

  float follow = 0.3F;
  float follow_decay = 0.9F;
  float memory = 0.7F;
  float recency = 0.1F;

  bool sparse_prefill = false;
  float sparse_threshold = 0.12F;

  // Turns off the steps that follow the top-k, which the published Selector does not have.
  void drop_last_steps() { follow = memory = recency = 0; }
  // The most drafts that one slow step checks for a sequence in exact mode.
  int32_t max_drafts() const { return std::min(max_gap - 1, 63); }
  // The most tokens that a working set holds. Exact mode needs room after the support for two sets
  // of drafts: those just accepted, and the next ones.
  int64_t working_set_tokens() const {
    if (mode == Mode::dense) return 0;
    return int64_t{sink} + budget + recent + (mode == Mode::exact ? 2 * max_drafts() : max_gap);
  }
};

// A numeric option, declared once for flags and requests.
struct OptionSpec {
  const char* name;
  const char* help;
  std::variant<int32_t*, float*> value;
  double min, max;
  bool has_flag;  // the others are set with --selector
};

// The specs point into `options`.
std::vector<OptionSpec> option_specs(SfiOptions& options);

// Sets the options that `object` names. Refuses a key that is neither an option nor in `others`.
void read_options(const JsonField& object, SfiOptions& options,
                  std::span<const std::string_view> others = {});

// Chooses `prompt_rows` unless the user set it. The number of paged layers caps it, so that one
// layer's attention logits for the Selector stay small next to the KV cache.
void fit_prompt_rows(SfiOptions& options, const ModelConfig& config);

// Chooses `recall` unless the user set it, or it is 0. A longer context needs more to stay as near
// to dense attention.
void fit_recall(SfiOptions& options, int64_t prompt_tokens);

// Throws InputError if the options contradict each other.
void check_options(const SfiOptions& options);

}  // namespace sfi
