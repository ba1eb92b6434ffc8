#include "cli/gitignore.h"

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <sstream>

namespace sfi {
namespace {

std::vector<std::string> names_of(const std::filesystem::path& path) {
  std::vector<std::string> names;
  for (const std::filesystem::path& name : path) {
    if (!name.empty()) names.push_back(name);
  }
  return names;
}

bool matches(const std::vector<std::string>& parts, std::span<const std::string> names) {
  std::vector<bool> reached(names.size() + 1);  // whether the parts so far can match i names
  reached[0] = true;
  for (const std::string& part : parts) {
    if (part == "**") {
      std::fill(std::find(reached.begin(), reached.end(), true), reached.end(), true);
      continue;
    }
    for (size_t i = names.size(); i > 0; --i) {
      reached[i] = reached[i - 1] && ::fnmatch(part.c_str(), names[i - 1].c_str(), 0) == 0;
    }
    reached[0] = false;
  }
  return reached.back();
}

}  // namespace

void IgnoreRules::add(const std::filesystem::path& folder, std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) line.pop_back();
    while (line.ends_with(' ') && !line.ends_with("\\ ")) line.pop_back();
    if (line.empty() || line.starts_with('#')) continue;
    Rule rule{names_of(folder).size(), {}, line.starts_with('!'), line.ends_with('/')};
    if (rule.negated) line.erase(0, 1);
    if (rule.folders_only) line.pop_back();
    if (line.find('/') == std::string::npos) line.insert(0, "**/");
    if (line.ends_with("/**")) line += "/*";  // all that is inside, not the folder itself
    rule.parts = names_of(std::filesystem::path(line).relative_path());
    rules_.push_back(std::move(rule));
  }
}

bool IgnoreRules::ignores(const std::filesystem::path& path, bool is_folder) const {
  const std::vector<std::string> names = names_of(path);
  const auto last = std::find_if(rules_.rbegin(), rules_.rend(), [&](const Rule& rule) {
    return (is_folder || !rule.folders_only) &&
           matches(rule.parts, std::span(names).subspan(rule.depth));
  });
  return last != rules_.rend() && !last->negated;
}

}  // namespace sfi
