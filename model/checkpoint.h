#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "model/config.h"
#include "model/generation_config.h"
#include "model/own_weights.h"
#include "model/safetensors.h"
#include "model/weights.h"
#include "text/tokenizer.h"

namespace sfi {

// A checkpoint folder, read and checked. Immutable, so safe to share between threads.
class Checkpoint {
 public:
  // `rope_scaling` is JSON text that extends the config's rotary scaling.
  explicit Checkpoint(const std::filesystem::path& folder,
                      const std::optional<std::string>& rope_scaling = std::nullopt,
                      KvType kv_type = KvType::bf16);
  // For weights that are in memory already. They must outlive the checkpoint.
  Checkpoint(ModelConfig config, HostWeights weights, Tokenizer tokenizer);

  const ModelConfig& config() const { return config_; }
  const GenerationConfig& generation() const { return generation_; }
  const HostWeights& weights() const { return weights_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }

  // The weights for one rank to run. The result must not outlive the checkpoint.
  OwnWeights own_weights(OwnWeights::Options options) const;
  // Releases the memory of the stored weights that were read so far. They stay readable.
  void let_go() const;

  // The tokens that end a generation, from both config files.
  std::vector<Token> end_tokens() const;

 private:
  ModelConfig config_;
  GenerationConfig generation_;
  std::optional<TensorFiles> files_;
  HostWeights weights_;
  Tokenizer tokenizer_;
};

// Reads config.json in `folder`.
ModelConfig load_model_config(const std::filesystem::path& folder,
                              const std::optional<std::string>& rope_scaling = std::nullopt);

}  // namespace sfi
