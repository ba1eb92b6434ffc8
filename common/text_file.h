// Text as people save it, turned into UTF-8 with "\n" line ends.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "common/error.h"
#include "common/sizes.h"

namespace sfi {

inline constexpr int64_t kMaxTextBytes = 256 * kMiB;

// The bytes are no text at all, as opposed to text in an encoding that we cannot tell.
class NotText : public InputError {
 public:
  using InputError::InputError;
};

struct DecodedText {
  std::string text;
  std::string_view encoding;  // that it was saved in
};

// Reads UTF-8, UTF-16 and UTF-32 (the last with a byte order mark) and Windows-1252, and refuses
// what is none of these. `name` is for messages.
DecodedText decode_quietly(std::string_view bytes, const std::string& name);
// The same, but it logs that it took the bytes for Windows-1252, which is a guess.
std::string decode_text(std::string_view bytes, const std::string& name);

std::string read_text_file(const std::filesystem::path& path);

// As a file stands in a prompt, before the next file or the question.
void append_document(std::string& prompt, std::string_view name, std::string_view text);

}  // namespace sfi
