#include "text/tokenizer_config.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>

namespace sfi {
namespace {

void refuse_tokenizer_keys(const JsonField& config) {
  const auto refuse_key = [&](const char* key) {
    config.at(key).reject("is not supported: remove it from that file, to tokenize without it");
  };
  for (const char* key : {"split_special_tokens", "fix_mistral_regex"}) {
    if (config.boolean_or(key, false)) refuse_key(key);
  }
  if (config.find("fast_tokenizer_files")) refuse_key("fast_tokenizer_files");
  // Without this key, transformers never cleans up the text of a BPE tokenizer.
  constexpr const char* kCleansBpe =
      "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
  if (config.boolean_or(kCleansBpe, false) &&
      config.boolean_or("clean_up_tokenization_spaces", false))
    refuse_key(kCleansBpe);
}

std::vector<TokenSettings> read_listed_tokens(const JsonField& decoder) {
  std::multimap<int64_t, TokenSettings> by_id;
  for (const std::string& key : decoder.keys()) {
    int64_t id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc() || end != key.data() + key.size())
      decoder.at(key).reject("must be named by a token id");
    by_id.emplace(id, TokenSettings::read(decoder.at(key)));
  }
  std::vector<TokenSettings> tokens;
  for (auto& [id, token] : by_id) tokens.push_back(std::move(token));
  return tokens;
}

// In the order in which transformers gives them ids.
std::vector<TokenSettings> read_named_tokens(const JsonField& config) {
  std::vector<TokenSettings> tokens;
  const auto add = [&](const std::optional<JsonField>& token) {
    if (token && token->is_string()) tokens.push_back({token->string(), true});
    if (token && token->raw().is_object()) tokens.push_back(TokenSettings::read(*token, true));
  };
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                          "cls_token", "mask_token"}) {
    add(config.find(key));
  }
  for (const std::string& key : config.keys()) {
    if (key.ends_with("_token")) add(config.find(key));
  }
  std::optional<JsonField> extra = config.find("extra_special_tokens");
  if (!extra || extra->raw().empty()) extra = config.find("additional_special_tokens");
  if (extra && extra->is_array()) std::ranges::for_each(extra->elements(), add);
  if (extra && !extra->is_array()) {
    for (const std::string& key : extra->keys()) add(extra->find(key));
  }
  return tokens;
}

Json read_optional_object(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) return Json::object();
  Json parsed = read_json_file(path);
  if (!parsed.is_object()) JsonField(parsed, path.string()).reject_as_not("an object");
  return parsed;
}

}  // namespace

TokenSettings TokenSettings::read(const JsonField& token, bool special_if_absent) {
  if (token.boolean_or("single_word", false)) token.at("single_word").reject("is not supported");
  const bool special = token.boolean_or("special", special_if_absent);
  return {.content = token.at("content").string(),
          .special = special,
          .normalized = token.boolean_or("normalized", !special),
          .strips_left = token.boolean_or("lstrip", false),
          .strips_right = token.boolean_or("rstrip", false)};
}

TokenizerConfig TokenizerConfig::load(const std::filesystem::path& folder) {
  Json parsed = read_optional_object(folder / kTokenizerConfigFile);
  const JsonField config(parsed, (folder / kTokenizerConfigFile).string());
  refuse_tokenizer_keys(config);
  TokenizerConfig result;
  if (const auto decoder = config.find("added_tokens_decoder")) {
    result.listed = read_listed_tokens(*decoder);
  } else {
    // As in transformers, this older file counts only beside a config of its own age.
    parsed.update(read_optional_object(folder / kSpecialTokensFile));
  }
  result.named = read_named_tokens(config);
  // Of the classes for byte-level BPE, only these build their own pre-tokenizer from this key.
  const std::string kind = config.string_or("tokenizer_class", "");
  if (const auto space = config.find("add_prefix_space");
      space && (kind.starts_with("GPT2") || kind.starts_with("Qwen2")))
    result.add_prefix_space = space->boolean();
  return result;
}

}  // namespace sfi
