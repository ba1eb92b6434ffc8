#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/quoted_text.h"
#include "text/token.h"

namespace sfi {

// A token that is matched as a whole string before BPE runs.
struct AddedToken {
  Token id = 0;
  std::string content;
  bool control = false;  // plain text where a user spells it
  bool strips_left = false;
  bool strips_right = false;
};

class AddedTokens {
 public:
  struct Match {
    Token id;
    size_t begin, end;  // with the white space that the token strips
  };

  void add(AddedToken token);

  // The leftmost match in `text` that starts at `from` or later, and the longest there. No control
  // token matches a byte in `quoted`.
  std::optional<Match> find(std::string_view text, size_t from,
                            std::span<const ByteRange> quoted) const;

 private:
  std::array<std::vector<AddedToken>, 256> by_first_byte_;  // each sorted by content
};

}  // namespace sfi
