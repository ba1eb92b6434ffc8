#include "cli/batch_input.h"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "common/utf8.h"

namespace sfi {
namespace {

constexpr size_t kBlockBytes = 1024;  // about a page of tokens

// Labels each block of a prompt with the index of the first line that has the same text up to the
// block's end. Sorting lines by their labels groups shared prefixes, for the prefix cache.
class PrefixNames {
 public:
  std::vector<size_t> of(const Json& line, size_t index) {
    const Json& body = line.contains("body") ? line["body"] : line;
    const std::string text = dump_json(body.contains("messages") ? body["messages"]
                                       : body.contains("prompt") ? body["prompt"]
                                                                 : Json());
    std::vector<size_t> names;
    size_t hash = 0;
    for (size_t at = 0; at + kBlockBytes <= text.size(); at += kBlockBytes) {
      hash =
          hash * 31 + std::hash<std::string_view>()(std::string_view(text).substr(at, kBlockBytes));
      names.push_back(first_with_.try_emplace(hash, index).first->second);
    }
    names.push_back(index);
    return names;
  }

 private:
  std::unordered_map<size_t, size_t> first_with_;
};

}  // namespace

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

BatchInput::BatchInput(const std::string& path, const Encoding& encoding,
                       const JsonLimits& limits) {
  std::vector<std::pair<std::vector<size_t>, BatchLine>> named;
  PrefixNames prefixes;
  std::unordered_map<std::string, int64_t> line_of;
  std::string_view rest = read(path, encoding);
  for (int64_t number = 1; !rest.empty(); ++number) {
    std::string_view text = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    if (text.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const std::string source = fmt::format("line {} of {}", number, path);
    const Json parsed = parse_json(text, source, limits);
    const JsonField id = JsonField(parsed, source).at("custom_id");
    const auto [first, is_new] = line_of.try_emplace(id.string(), number);
    if (!is_new)
      id.reject(fmt::format("is that of line {} too: give each line its own", first->second));
    named.emplace_back(prefixes.of(parsed, named.size()),
                       BatchLine{id.string(), text, sha256(dump_json(parsed))});
  }
  if (named.empty()) refuse("{} holds no requests: write one JSON object on each line", path);
  std::ranges::sort(named, {}, [](const auto& entry) -> const auto& { return entry.first; });
  for (auto& [names, line] : named) lines_.push_back(std::move(line));
}

}  // namespace sfi
