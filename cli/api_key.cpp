#include "cli/api_key.h"

#include "common/text_file.h"

namespace sfi {

std::string ApiKey::read() const {
  const std::string text = file ? read_text_file(*file) : given;
  const size_t begin = text.find_first_not_of(" \t\r\n");
  if (begin == std::string::npos) {
    if (file) refuse("--api-key-file {} is empty: write the key in it", *file);
    if (!text.empty()) refuse("the API key is only white space: give another, or none");
    return {};
  }
  std::string key = text.substr(begin, text.find_last_not_of(" \t\r\n") + 1 - begin);
  if (key.find_first_of("\r\n") != std::string::npos)
    refuse("the API key has several lines: give one key");
  return key;
}

}  // namespace sfi
