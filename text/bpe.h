#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/json.h"
#include "text/token.h"

namespace sfi {

// tokenizer.json spells each byte as a visible character. This undoes that, or is empty if `text`
// holds a character that stands for no byte.
std::optional<std::string> spelled_bytes(std::string_view text);

// Byte-level byte-pair encoding. Safe to share between threads.
class Bpe {
 public:
  // `model` is the `model` of a tokenizer.json.
  explicit Bpe(const JsonField& model);

  // Appends the tokens of one word, in time n log n.
  void encode(std::string_view word, std::vector<Token>& tokens) const;

  // Indexed by token; empty where an id is unused.
  const std::vector<std::string>& token_bytes() const { return token_bytes_; }

 private:
  struct Merge {
    uint32_t rank;
    Token result;
  };
  class Word;

  void read_merges(const JsonField& merges,
                   const boost::unordered_flat_map<std::string, Token>& ids);

  std::vector<std::string> token_bytes_;
  // A byte without a token becomes the unknown token, or is dropped if there is none.
  std::array<std::optional<Token>, 256> byte_tokens_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  boost::unordered_flat_map<std::string, Token> whole_words_;  // only with `ignore_merges`
};

}  // namespace sfi
