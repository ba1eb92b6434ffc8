// Times short requests that arrive while a long prefill runs.
#pragma once

#include <vector>

#include "coordinator/engine/engine.h"
#include "model/checkpoint.h"

namespace sfi {

struct MixSettings {
  int64_t num_short = 0;                           // none means no mix
  int64_t context = 61'440;                        // where the long prefill is when they start
  double interval = 2;                             // mean seconds between arrivals
  int32_t prompt_tokens = 32, answer_tokens = 24;  // of a short request
};

struct MixResult {
  std::vector<double> first_token_seconds;        // of each short request, from its submission
  std::vector<double> between_tokens_seconds;     // of them all
  double prefill_tokens_per_second = 0;           // of the long one, meanwhile
  int64_t first_position = 0, last_position = 0;  // that it covered
};

MixResult run_mix(Engine& engine, const Checkpoint& checkpoint, const SfiOptions& options,
                  const MixSettings& settings);

}  // namespace sfi
