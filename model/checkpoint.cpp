#include "model/checkpoint.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "model/families/families.h"
#include "text/output_format.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

fs::path required_file(const fs::path& folder, const char* name) {
  if (!fs::exists(folder / name)) {
    refuse("{} has no {}: --model must name a whole Hugging Face checkpoint", folder.string(),
           name);
  }
  return folder / name;
}

// As in transformers, config.json stands in for a file that is absent.
GenerationConfig load_generation_config(const fs::path& folder) {
  fs::path path = folder / "generation_config.json";
  if (!fs::exists(path)) path = folder / "config.json";
  const Json parsed = read_json_file(path);
  return read_generation_config({parsed, path.string()});
}

// Qwen3.5's configs do not name the token that ends its turns, and its tokenizer does.
std::optional<Token> find_tokenizers_end(const fs::path& folder, const Tokenizer& tokenizer) {
  const fs::path path = folder / kTokenizerConfigFile;
  if (!fs::exists(path)) return std::nullopt;
  const Json parsed = read_json_file(path);
  const std::optional<JsonField> token = JsonField(parsed, path.string()).find("eos_token");
  if (!token) return std::nullopt;
  return tokenizer.find_added((token->is_string() ? *token : token->at("content")).string());
}

}  // namespace

ModelConfig load_model_config(const fs::path& folder,
                              const std::optional<std::string>& rope_scaling) {
  const fs::path path = required_file(folder, "config.json");
  const Json parsed = read_json_file(path);
  return read_model_config({parsed, path.string()}, rope_scaling);
}

Checkpoint::Checkpoint(const fs::path& folder, const std::optional<std::string>& rope_scaling,
                       KvType kv_type) try
    : config_(load_model_config(folder, rope_scaling)),
      generation_(load_generation_config(folder)),
      files_(std::in_place, folder),
      weights_(find_weights(config_, *files_)),
      tokenizer_(Tokenizer::from_file(required_file(folder, "tokenizer.json"),
                                      TokenizerConfig::load(folder), config_.vocab_size)) {
  config_.heads = with_kv_type(config_.heads, kv_type);
  if (tokenizer_.size() > config_.vocab_size) {
    refuse(
        "{}: tokenizer.json has {} tokens but the model has only {}: use the tokenizer that "
        "came with the weights",
        folder.string(), tokenizer_.size(), config_.vocab_size);
  }
  if (const auto token = find_tokenizers_end(folder, tokenizer_))
    generation_.end_tokens.push_back(*token);
  // gpt-oss's first releases do not name the token that ends a tool call.
  if (const auto token = tokenizer_.find_added("<|call|>"); token && has_channels(tokenizer_))
    generation_.end_tokens.push_back(*token);
  // A token that the tokenizer lacks is never sampled.
  std::erase_if(generation_.banned,
                [&](const auto& tokens) { return tokens.back() >= tokenizer_.size(); });
} catch (const fs::filesystem_error& error) {
  refuse("cannot read {}: {}", error.path1().string(), error.code().message());
}

Checkpoint::Checkpoint(ModelConfig config, HostWeights weights, Tokenizer tokenizer)
    : config_(std::move(config)), weights_(std::move(weights)), tokenizer_(std::move(tokenizer)) {}

OwnWeights Checkpoint::own_weights(OwnWeights::Options options) const {
  options.after_reading = [this] { let_go(); };
  return {weights_, options};
}

void Checkpoint::let_go() const {
  if (files_) files_->let_go();
}

std::vector<Token> Checkpoint::end_tokens() const {
  std::vector<Token> tokens = config_.end_tokens;
  tokens.insert(tokens.end(), generation_.end_tokens.begin(), generation_.end_tokens.end());
  return tokens;
}

}  // namespace sfi
