#pragma once

#include <deque>
#include <vector>

#include "model/weights.h"

namespace sfi {

// With a mean of 0 and a standard deviation of `spread`.
std::vector<Bf16> random_bf16(int64_t count, double spread, uint64_t seed);
// The same values, widened.
std::vector<float> random_floats(int64_t count, double spread, uint64_t seed);
// Each is `least` plus the bits of `mask`, at random.
std::vector<std::byte> random_bytes(int64_t count, uint8_t least, uint8_t mask, uint64_t seed);
// Ids below `num_tokens`.
std::vector<Token> random_prompt(int64_t length, uint64_t seed, int64_t num_tokens);

// A small model in memory that uses every operation: biases, scales, and norms on queries and keys.
// It is the same on every rank.
class RandomModel {
 public:
  // Only its first layer may have experts, and its second does not rotate. Its MLPs and vocabulary
  // grow with `group_size`, so that each member's share suits the usual kernels.
  // With another `first_mixer`, it also has the rest of what Gemma, gpt-oss or Qwen's hybrids add.
  RandomModel(const HeadShape& heads, int num_layers, bool has_experts, int group_size = 1,
              Mixer first_mixer = Mixer::full);
  RandomModel(const RandomModel&) = delete;
  RandomModel& operator=(const RandomModel&) = delete;

  // Replaces the layers' matrices with others in FP8, whose scales differ from block to block.
  void store_in_fp8();
  // The same for the experts' matrices and MXFP4.
  void store_in_mxfp4();

  const ModelConfig& config() const { return config_; }
  const HostWeights& weights() const { return weights_; }

 private:
  HostTensor tensor(int64_t rows, int64_t columns, double spread);
  std::span<const std::byte> bytes(int64_t count, uint8_t least, uint8_t mask);

  std::deque<std::vector<Bf16>> values_;
  std::deque<std::vector<std::byte>> bytes_;
  ModelConfig config_;
  HostWeights weights_;
};

}  // namespace sfi
