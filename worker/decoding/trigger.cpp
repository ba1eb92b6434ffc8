#include "worker/decoding/trigger.h"

#include "common/utf8.h"

namespace sfi {

bool is_boundary(std::string_view bytes) {
  constexpr std::u32string_view kEndings = U".?!。？！";
  // Python counts \x1c to \x1f as white space, and the method's reference code is in Python.
  constexpr std::u32string_view kClosers = U"\"'”’)\x1c\x1d\x1e\x1f";
  bool ends_sentence = false;
  while (!bytes.empty()) {
    const Utf8Char c = first_char(bytes);
    bytes.remove_prefix(c.size);
    if (c.code == U'\n') return true;
    if (is_white_space(c.code) || kClosers.find(c.code) != std::u32string_view::npos) continue;
    ends_sentence = kEndings.find(c.code) != std::u32string_view::npos;
  }
  return ends_sentence;
}

Vocabulary Vocabulary::of(const Checkpoint& checkpoint) {
  const Tokenizer& tokenizer = checkpoint.tokenizer();
  std::vector<bool> boundaries(tokenizer.size());
  for (Token token = 0; token < tokenizer.size(); ++token) {
    boundaries[token] = is_boundary(tokenizer.bytes(token));
  }
  return {std::move(boundaries), checkpoint.end_tokens(), checkpoint.generation().banned,
          &tokenizer};
}

bool Trigger::advance(bool boundary, const SfiOptions& options) {
  const bool starts_sentence = after_boundary_ && !boundary;
  after_boundary_ = boundary;
  ++gap_;
  const bool slow = options.mode == Mode::dense || gap_ >= options.max_gap ||
                    (starts_sentence && gap_ >= options.min_gap);
  if (slow) gap_ = 0;
  return slow;
}

}  // namespace sfi
