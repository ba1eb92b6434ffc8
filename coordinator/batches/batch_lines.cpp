#include "coordinator/batches/batch_lines.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "common/error.h"
#include "common/ids.h"

namespace sfi {
namespace {

constexpr size_t kBlockBytes = 1024;  // about a page of tokens

// Labels each block of a prompt with the index of the first line that has the same text up to the
// block's end. Sorting lines by their labels groups shared prefixes, for the prefix cache.
class PrefixNames {
 public:
  std::vector<size_t> of(const Json& line, size_t index) {
    const Json& body = line.contains("body") ? line["body"] : line;
    std::string text;
    for (const char* key : {"system", "instructions", "messages", "input", "prompt"})
      text += body.contains(key) ? dump_json(body[key]) : "";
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

std::vector<BatchLine> split_batch(std::string_view file, const std::string& name,
                                   const JsonLimits& limits, size_t most_lines) {
  std::vector<std::pair<std::vector<size_t>, BatchLine>> named;
  PrefixNames prefixes;
  std::unordered_map<std::string, int64_t> line_of;
  std::string_view rest = file;
  for (int64_t number = 1; !rest.empty(); ++number) {
    std::string_view text = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    if (text.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    if (named.size() == most_lines)
      refuse("{} holds more than the limit of {} requests: split it", name, most_lines);
    const std::string source = fmt::format("line {} of {}", number, name);
    const Json parsed = parse_json(text, source, limits);
    const JsonField id = JsonField(parsed, source).at("custom_id");
    const auto [first, is_new] = line_of.try_emplace(id.string(), number);
    if (!is_new)
      id.reject(fmt::format("is that of line {} too: give each line its own", first->second));
    named.emplace_back(prefixes.of(parsed, named.size()),
                       BatchLine{id.string(), text, sha256(dump_json(parsed))});
  }
  if (named.empty()) refuse("{} holds no requests: write one JSON object on each line", name);
  std::ranges::sort(named, {}, [](const auto& entry) -> const auto& { return entry.first; });
  std::vector<BatchLine> lines;
  lines.reserve(named.size());
  for (auto& [names, line] : named) lines.push_back(std::move(line));
  return lines;
}

std::string batch_result(const std::string& custom_id, const HttpResponse& response,
                         std::string_view more) {
  const std::string id = new_id("");
  const std::string error =
      response.status == 200 ? "null" : dump_json(Json::parse(response.body).at("error"));
  return fmt::format(
      R"({}{}","custom_id":{},"response":{{"status_code":{},"request_id":"req_{}","body":{}}},"error":{}{}}})"
      "\n",
      kResultStart, id, dump_json(custom_id), response.status, id, response.body, error, more);
}

}  // namespace sfi
