#include "model/generation_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace sfi {
namespace {

constexpr size_t kMaxStopStringBytes = 1024;

// The keys that transformers obeys and we do not, each with the value that changes nothing. A null
// stands for a key that has no such value. `do_sample` chooses between the last two groups.
const Json& unsupported_generation_keys() {
  static const Json keys = Json::parse(R"({
    "always": {
      "num_beams": 1, "num_return_sequences": 1, "dola_layers": null,
      "constraints": null, "force_words_ids": null, "guidance_scale": 1, "sequence_bias": null,
      "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
      "min_new_tokens": 0, "forced_bos_token_id": null, "forced_eos_token_id": null,
      "exponential_decay_length_penalty": null, "begin_suppress_tokens": [], "max_time": null,
      "watermarking_config": null, "token_healing": false},
    "sampling": {"top_h": null, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0},
    "greedy": {"penalty_alpha": 0}})");
  return keys;
}

[[noreturn]] void refuse_generation_key(const JsonField& field) {
  field.reject("is not supported: remove it from that file, to generate without it");
}

void refuse_generation_keys(const JsonField& config, const char* group) {
  for (const auto& [key, neutral] : unsupported_generation_keys()[group].items()) {
    if (const auto field = config.find(key); field && field->raw() != neutral)
      refuse_generation_key(*field);
  }
}

BannedSequences read_banned(const JsonField& config, const std::vector<Token>& end_tokens) {
  BannedSequences banned;
  if (const auto tokens = config.find("suppress_tokens")) {
    for (const Token token : tokens->integers(0, kMaxVocabularySize)) banned.push_back({token});
  }
  if (const auto words = config.find("bad_words_ids")) {
    for (const JsonField& word : words->elements()) {
      std::vector<Token> tokens = word.integers(0, kMaxVocabularySize);
      if (tokens.empty() || std::ssize(tokens) > kMaxBannedLength)
        word.reject(fmt::format("must hold from 1 to {} token ids", kMaxBannedLength));
      // As in transformers, an end token by itself is no bad word.
      if (tokens.size() > 1 || std::ranges::count(end_tokens, tokens[0]) == 0)
        banned.push_back(std::move(tokens));
    }
  }
  return banned;
}

std::vector<std::string> read_stop_strings(const JsonField& field) {
  std::vector<std::string> stops;
  for (const JsonField& stop : field.is_array() ? field.elements() : std::vector{field}) {
    if (stop.string().empty() || stop.string().size() > kMaxStopStringBytes)
      stop.reject(fmt::format("must be from 1 to {} bytes long", kMaxStopStringBytes));
    stops.push_back(stop.string());
  }
  return stops;
}

}  // namespace

std::vector<Token> read_end_tokens(const JsonField& config) {
  const auto ids = config.find("eos_token_id");
  if (!ids) return {};
  if (ids->is_array()) return ids->integers(0, kMaxVocabularySize);
  return {static_cast<Token>(ids->integer(0, kMaxVocabularySize))};
}

GenerationConfig read_generation_config(const JsonField& config) {
  refuse_generation_keys(config, "always");
  refuse_generation_keys(config, config.boolean_or("do_sample", false) ? "sampling" : "greedy");
  // It counts the prompt, which has a token at least.
  if (config.integer_or("min_length", 0, 0, INT64_MAX) > 1)
    refuse_generation_key(config.at("min_length"));
  if (config.string_or("cache_implementation", "") == "quantized")
    config.at("cache_implementation").reject("is not supported: remove it, and see --kv-dtype");

  GenerationConfig generation;
  generation.end_tokens = read_end_tokens(config);
  generation.banned = read_banned(config, generation.end_tokens);
  generation.temperature = config.number_or("temperature", generation.temperature, 0, 100);
  if (!config.boolean_or("do_sample", true)) generation.temperature = 0;
  generation.top_p = config.number_or("top_p", generation.top_p, 0, 1);
  generation.top_k = config.integer_or("top_k", generation.top_k, -1, kMaxVocabularySize);
  generation.min_p = config.number_or("min_p", generation.min_p, 0, 1);
  generation.repetition_penalty =
      config.number_or("repetition_penalty", generation.repetition_penalty, 0.01, 100);
  if (const auto count = config.find("max_new_tokens")) {
    generation.max_new_tokens = count->integer(1, INT64_MAX);
  } else if (const auto length = config.find("max_length")) {
    generation.max_length = length->integer(1, INT64_MAX);
  }
  if (const auto stops = config.find("stop_strings")) generation.stops = read_stop_strings(*stops);
  return generation;
}

}  // namespace sfi
