// Tokenizers that come from SentencePiece write each space as a mark, and may put one before a
// text.
#pragma once

#include <string>
#include <string_view>

#include "common/json.h"

namespace sfi {

inline constexpr std::string_view kSpaceMark = "▁";
inline constexpr char32_t kSpaceMarkCode = U'▁';

// `spelling` with a space for each mark.
std::string without_space_marks(std::string_view spelling);

enum class SpacePrefix : uint8_t {
  none,
  // A normalizer puts one before each stretch between the added tokens that are not normalised.
  each_stretch,
  // A pre-tokenizer puts one before each piece between added tokens, or only at the text's start,
  // unless a space is there already.
  each_piece,
  first_piece,
};

// Reads the `normalizer` and `pre_tokenizer` of a tokenizer.json whose model has byte fallback.
// Refuses them unless all that they do is to mark spaces.
SpacePrefix read_space_marks(const JsonField& settings);

}  // namespace sfi
