// What the CPU does with a row of logits, whole or a member's share.
#pragma once

#include <span>

#include "kernels/sampling_ops.h"

namespace sfi::cpu {

// These four count tokens from the start of `logits`.
Token most_likely(std::span<const float> logits);
double log_normaliser(std::span<const float> logits);
// Fills `top` with the likeliest tokens and their logits, and returns their number.
int32_t find_likeliest(std::span<const float> logits, int32_t count, TokenLogprob* top);
// `weights` may be `logits`.
void weigh_logits(std::span<const float> logits, float highest, float temperature,
                  std::span<float> weights);

// Applies a row's edits and mask to the tokens from `first` on, which is a multiple of 32.
void edit_logits(const SampleRow& row, const LogitEdit* edits, const uint32_t* masks, Token first,
                 std::span<float> logits);
// Among the tokens from `first` on whose weights reach `least`. If none does, it returns `winner`.
RaceWinner run_race(const SampleRow& row, Token first, std::span<const float> weights, float least,
                    RaceWinner winner);

}  // namespace sfi::cpu
