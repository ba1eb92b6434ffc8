// What tokenizer_config.json adds to tokenizer.json, as transformers reads it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/json.h"

namespace sfi {

inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";

// A token that is matched as a whole string, before it has an id.
struct TokenSettings {
  std::string content;
  bool special = false;
  bool normalized = false;  // it is looked for after the normaliser has run
  bool strips_left = false;
  bool strips_right = false;

  // From an object with `content` and the flags, as both files write it.
  static TokenSettings read(const JsonField& token, bool special_if_absent = false);
};

struct TokenizerConfig {
  // `added_tokens_decoder`, in order of id. Each replaces an added token of the same spelling.
  std::vector<TokenSettings> listed;
  // `pad_token` and the like. Each is added only if no added token has its spelling.
  std::vector<TokenSettings> named;
  std::optional<bool> add_prefix_space;  // if transformers would obey it over tokenizer.json

  // Both files are optional. Refuses, by name, a key that would change transformers' ids or text
  // and that we cannot obey.
  static TokenizerConfig load(const std::filesystem::path& folder);
};

}  // namespace sfi
