// Decides when a sequence needs a slow step: at the start of a sentence, or after `max_gap` tokens.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "model/checkpoint.h"
#include "worker/options.h"

namespace sfi {

// Whether a token with these bytes holds a newline or ends a sentence.
bool is_boundary(std::string_view bytes);

// What decoding needs to know about the tokens that may be sampled.
struct Vocabulary {
  std::vector<bool> boundaries;  // is_boundary of each token
  std::vector<Token> end_tokens;
  BannedSequences banned;
  const Tokenizer* tokenizer = nullptr;  // only grammars need it

  static Vocabulary of(const Checkpoint& checkpoint);
  int64_t size() const { return std::ssize(boundaries); }
};

class Trigger {
 public:
  // Call once for each generated token. Returns whether the step that takes it as input is slow.
  bool advance(bool boundary, const SfiOptions& options);

 private:
  int32_t gap_ = 0;
  bool after_boundary_ = false;
};

}  // namespace sfi
