#include "cli/api_key.h"

#include <boost/algorithm/string/trim.hpp>
#include <cstdlib>
#include <sstream>

#include "common/text_file.h"

namespace sfi {
namespace {

// An empty SFI_API_KEY counts as given and is refused later: it is usually an unset secret.
std::optional<std::string> read_text(const ApiKey& key) {
  if (key.file) return read_text_file(*key.file);
  if (key.given) return key.given;
  const char* variable = std::getenv("SFI_API_KEY");  // NOLINT(concurrency-mt-unsafe): never set
  return variable == nullptr ? std::nullopt : std::optional<std::string>(variable);
}

}  // namespace

std::vector<std::string> ApiKey::read_for_server() const {
  const std::optional<std::string> text = read_text(*this);
  if (!text) return {};
  std::vector<std::string> keys;
  std::istringstream lines(*text);
  for (std::string line; std::getline(lines, line);) {
    boost::trim_if(line, boost::is_any_of(" \t\r"));
    const bool is_comment = file && line.starts_with("# ");  // it must never count as a key
    if (!line.empty() && !is_comment) keys.push_back(line);
  }
  if (keys.empty() && file) refuse("--api-key-file {} is empty: write the key in it", *file);
  if (keys.empty()) {
    refuse("{} is empty or only white space: give a key, or leave it out altogether",
           given ? "--api-key" : "SFI_API_KEY");
  }
  if (!file && (keys.size() > 1 || keys[0].find('\r') != std::string::npos))
    refuse("the API key has several lines: give one key, or several in --api-key-file");
  return keys;
}

std::string ApiKey::read_for_client() const {
  if (!file && read_text(*this).value_or("").empty()) return {};
  const std::vector<std::string> keys = read_for_server();
  if (keys.size() > 1) refuse("--api-key-file has several lines: give a client one key");
  return keys[0];
}

}  // namespace sfi
