#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/json.h"
#include "text/token.h"

namespace sfi {

// Byte-pair encoding. It starts from bytes, or with `byte_fallback` from characters, of which those
// without a token become their bytes. Safe to share between threads.
class Bpe {
 public:
  // `model` is the `model` of a tokenizer.json.
  explicit Bpe(const JsonField& model);

  bool has_fallback() const { return has_fallback_; }
  // The bytes that a token's spelling in tokenizer.json stands for. Empty if it has a character
  // that stands for none.
  std::optional<std::string> bytes_of(std::string_view text) const;
  // With byte fallback: the size of the shortest start of `text` that no merge can reach past.
  size_t word_size(std::string_view text) const;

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

  void add_character_token(const std::string& spelling, Token id);
  void add_junction(const JsonField& merges, const std::string& left, const std::string& right);
  void read_merges(const JsonField& merges,
                   const boost::unordered_flat_map<std::string, Token>& ids);

  bool has_fallback_;
  // With that, these two take a space and its mark for the same. A junction is the last character
  // of a merge's left token, and the first of its right one.
  boost::unordered_flat_map<char32_t, Token> character_tokens_;
  boost::unordered_flat_set<uint64_t> junctions_;

  std::vector<std::string> token_bytes_;
  // A byte without a token becomes the unknown token, or is dropped if there is none.
  std::array<std::optional<Token>, 256> byte_tokens_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  boost::unordered_flat_map<std::string, Token> whole_words_;  // only with `ignore_merges`
};

}  // namespace sfi
