// Text as people save it, turned into UTF-8 with "\n" line ends.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "common/error.h"
#include "common/sizes.h"

namespace sfi {

inline constexpr int64_t kMaxTextBytes = 256 * kMiB;

// The bytes are no text at all, as opposed to text in another encoding.
class NotText : public InputError {
 public:
  using InputError::InputError;
};

struct DecodedText {
  std::string text;
  std::string encoding;  // of the original bytes
};

// The encoding of text that has no byte order mark. It is never guessed.
struct Encoding {
  std::optional<std::string> name;  // as iconv knows it; UTF-8 if not set
  std::string_view option;          // the option that sets it, for messages; may be empty

  static Encoding from_flag(const std::optional<std::string>& name) { return {name, "--encoding"}; }
};

// Throws InputError with the offset of the first bad byte. `name` is for messages.
DecodedText decode_text(std::string_view bytes, const std::string& name,
                        const Encoding& encoding = {});

std::string read_text_file(const std::filesystem::path& path, const Encoding& encoding = {});

}  // namespace sfi
