#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/json.h"
#include "text/quoted_text.h"
#include "text/token.h"
#include "text/tokenizer_config.h"

namespace sfi {

struct EncodeOptions {
  // Whether to add what the tokenizer puts round every text, such as a BOS token.
  bool add_special_tokens = true;
  // Whether the spelling of a control token, such as "<|im_end|>", becomes that token. A control
  // token is one marked special, or an added token spelled <|...|> or <｜...｜>.
  bool match_special = true;
  // Encoding stops soon after it has more tokens than this.
  int64_t stop_after = INT64_MAX;
  // A control token whose spelling overlaps one of these stays plain text. Sorted and disjoint.
  std::span<const ByteRange> quoted;
};

// A BPE tokenizer, byte-level or SentencePiece's with byte fallback, giving the ids of the
// `tokenizers` library. Safe to share between threads.
class Tokenizer {
 public:
  // Refuses, by name, any part of a tokenizer.json that it does not implement. Added tokens
  // are left out if their ids would reach `max_size`, since the model has no rows for those.
  explicit Tokenizer(const JsonField& settings, const TokenizerConfig& config = {},
                     int64_t max_size = kMaxVocabularySize);
  static Tokenizer from_file(const std::filesystem::path& path, const TokenizerConfig& config = {},
                             int64_t max_size = kMaxVocabularySize);
  Tokenizer(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Refuses text that is not UTF-8, or that holds a word of over 8 MiB.
  std::vector<Token> encode(std::string_view text, const EncodeOptions& options = {}) const;

  // Returns the text, with control tokens spelled out. Invalid UTF-8 becomes U+FFFD.
  std::string decode(std::span<const Token> tokens) const;

  // One more than the highest id.
  Token size() const;
  // The size without the tokens that only tokenizer_config.json adds.
  Token size_in_file() const;
  // A token's bytes, which may be part of a character. Empty for an id that the tokenizer lacks.
  std::string_view bytes(Token token) const;
  bool is_special(Token token) const;
  // The added token with exactly that spelling.
  std::optional<Token> find_added(std::string_view content) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace sfi
