// When a slow step is due.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "model/checkpoint.h"
#include "worker/options.h"

namespace sfi {

// Whether a token with these bytes holds a newline or ends a sentence.
bool is_boundary(std::string_view bytes);

// What the steps need to know of the tokens that may be sampled.
struct Vocabulary {
  std::vector<bool> boundaries;  // by token
  std::vector<Token> end_tokens;
  BannedSequences banned;

  static Vocabulary of(const Checkpoint& checkpoint);
  int64_t size() const { return std::ssize(boundaries); }
};

class Trigger {
 public:
  // Call it for each generated token: returns whether the step that takes it as input is slow.
  bool advance(bool boundary, const SfiOptions& options);

 private:
  int32_t gap_ = 0;
  bool after_boundary_ = false;
};

}  // namespace sfi
