#include "cli/batch_input.h"

#include <unistd.h>

#include "common/utf8.h"

namespace sfi {

std::string_view BatchInput::read(const std::string& path, const Encoding& encoding) {
  std::error_code unknown;
  if (path == "-") {
    converted_ = read_descriptor(STDIN_FILENO, "standard input", kMaxTextBytes);
  } else if (!std::filesystem::is_regular_file(path, unknown)) {
    converted_ = read_file(path, kMaxTextBytes);
  } else {
    const std::span<const std::byte> bytes = mapped_.emplace(path).bytes();
    const std::string_view text = as_text(bytes);
    // Plain UTF-8 is used in place. Other encodings and CR line ends fail one of these tests.
    if (!encoding.name && text.find('\n') != std::string_view::npos &&
        text.find('\0') == std::string_view::npos && is_utf8(text))
      return text;
    converted_ = read_file(path, kMaxTextBytes);
  }
  return converted_ = decode_text(converted_, path, encoding).text;
}

BatchInput::BatchInput(const std::string& path, const Encoding& encoding, const JsonLimits& limits)
    : lines_(split_batch(read(path, encoding), path, limits)) {}

}  // namespace sfi
