#include "text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "common/utf8.h"

namespace sfi {
namespace {

struct CodeRange {
  char32_t first, last;
};

// Characters that take no part in normalisation. The tables of `tokenizers` are from Unicode 9, so
// it leaves later marks where they are. U+11A7 is here because utf8proc drops it after a syllable.
// clang-format off
constexpr auto kInert = std::to_array<CodeRange>({
    {0x07FD, 0x07FD}, {0x0898, 0x089F}, {0x08CA, 0x08D3}, {0x09FE, 0x09FE}, {0x0C3C, 0x0C3C},
    {0x0D3B, 0x0D3C}, {0x0EBA, 0x0EBA}, {0x11A7, 0x11A7}, {0x1715, 0x1715}, {0x1ABF, 0x1ACE},
    {0x1DF6, 0x1DFA}, {0xA82C, 0xA82C}, {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10F46, 0x10F50},
    {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D45}, {0x11D97, 0x11D97},
    {0x16FF0, 0x16FF1}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}});
// clang-format on

bool is_inert(char32_t code) {
  const auto* range = std::ranges::lower_bound(kInert, code, {}, &CodeRange::last);
  return range != kInert.end() && range->first <= code;
}

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

void decompose(char32_t code, std::vector<utf8proc_int32_t>& codes) {
  std::array<utf8proc_int32_t, 8> parts{};  // a canonical decomposition has at most four
  const utf8proc_ssize_t count = utf8proc_decompose_char(
      static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// Orders and composes `codes`, and moves them to `text`. utf8proc's own ordering is quadratic in
// the length of a run of marks.
void compose(std::vector<utf8proc_int32_t>& codes, std::string& text) {
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if(run, codes.end(), [](auto c) { return combining_class(c) == 0; });
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end == codes.end() ? end : end + 1;
  }
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (codes.size() > 1) {
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions));
  }
  for (const utf8proc_int32_t code : codes) append_char(text, code);
  codes.clear();
}

// Whether the texts before and from `at` can be normalised apart.
bool is_boundary(std::string_view text, size_t at) {
  if (at == 0 || at == text.size()) return true;
  const Utf8Char c = first_char(text.substr(at));
  if (c.state != Utf8Char::State::valid) return false;  // inside a character
  if (c.code < 0x80 || is_inert(c.code)) return true;
  std::vector<utf8proc_int32_t> parts;
  decompose(c.code, parts);
  // Only marks and Hangul's vowels and final consonants join what comes before them.
  const utf8proc_category_t category = utf8proc_category(parts[0]);
  return category != UTF8PROC_CATEGORY_MN && category != UTF8PROC_CATEGORY_MC &&
         (parts[0] < 0x1161 || parts[0] > 0x11C2);
}

void append_nfc(std::string_view text, std::string& normal) {
  std::vector<utf8proc_int32_t> pending;
  while (!text.empty()) {
    const Utf8Char c = first_char(text);
    text.remove_prefix(c.size);
    if (c.code < 0x80) {  // nothing before an ASCII character combines with it
      compose(pending, normal);
      if (text.empty() || static_cast<unsigned char>(text[0]) < 0x80) {
        normal += static_cast<char>(c.code);
      } else {
        pending.push_back(static_cast<utf8proc_int32_t>(c.code));
      }
    } else if (is_inert(c.code)) {
      compose(pending, normal);
      append_char(normal, c.code);
    } else {
      decompose(c.code, pending);
    }
  }
  compose(pending, normal);
}

}  // namespace

std::string to_nfc(std::string_view text) { return to_nfc(text, {}).text; }

QuotedText to_nfc(std::string_view text, std::span<const ByteRange> quoted) {
  QuotedText normal;
  normal.text.reserve(text.size());
  size_t done = 0;
  for (auto [begin, end] : quoted) {
    if (end <= done) continue;
    begin = std::max(begin, done);
    const size_t first_quoted = begin;
    while (begin > done && !is_boundary(text, begin)) --begin;
    while (!is_boundary(text, end)) ++end;
    append_nfc(text.substr(done, begin - done), normal.text);
    size_t normal_begin = normal.text.size();
    append_nfc(text.substr(begin, end - begin), normal.text);
    // A message that starts with a mark must not quote the end of the control token before it.
    const std::string lead = to_nfc(text.substr(begin, first_quoted - begin));
    if (std::string_view(normal.text).substr(normal_begin).starts_with(lead))
      normal_begin += lead.size();
    normal.quoted.push_back({normal_begin, normal.text.size()});
    done = end;
  }
  append_nfc(text.substr(done), normal.text);
  return normal;
}

}  // namespace sfi
