#include "text/grammar/patterns.h"

#include <fmt/format.h>

#include "common/utf8.h"

namespace sfi {

std::string with_escapes(std::string_view pattern) {
  std::string escaped;
  while (!pattern.empty()) {
    const Utf8Char c = first_char(pattern);
    const auto code = static_cast<uint32_t>(c.code);
    escaped += code >= 0x20 && code < 0x7f ? std::string(1, pattern.front())
                                           : fmt::format("\\u{{{:x}}}", code);
    pattern.remove_prefix(c.size);
  }
  return escaped;
}

std::string with_open_end(const std::string& pattern) {
  const bool has_start = pattern.starts_with('^');
  const bool has_end = pattern.ends_with('$') && !pattern.ends_with("\\$");
  if (has_start == has_end || pattern.find('|') < pattern.find('(')) return pattern;
  return has_start ? pattern + ".*" : ".*" + pattern;
}

std::optional<std::string> pattern_of_format(std::string_view format) {
  constexpr const char* kFourth = "(0[48]|[2468][048]|[13579][26])";
  constexpr const char* kByte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  constexpr const char* kMinute = R"(([01]\d|2[0-3]):[0-5]\d)";
  std::string date = fmt::format(
      R"(((\d\d(0[1-9]|[1-9]\d)|(0[1-9]|[1-9]\d)00)-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|)"
      R"((0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(\d\d{0}|{0}00)-02-29))",
      kFourth);
  std::string time = fmt::format(R"({0}:[0-5]\d(\.\d+)?(Z|[+-]{0}))", kMinute);
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "ipv4") return fmt::format(R"({0}\.{0}\.{0}\.{0})", kByte);
  return std::nullopt;
}

}  // namespace sfi
