#include "text/jinja/strings.h"

#include <algorithm>
#include <cstring>

#include "common/error.h"
#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

void add_piece(std::vector<Value>& pieces, Text piece, Budget& budget) {
  budget.allocate(sizeof(Value));
  pieces.emplace_back(std::move(piece));
}

// The separator nearest to one end of `text`.
std::optional<ByteRange> find_separator(std::string_view text, const Value& separator, Side from,
                                        Budget& budget) {
  if (separator.is<None>()) {
    const auto in_word = [](char32_t code) { return !is_space(code); };
    const size_t word =
        from == Side::left ? prefix_bytes(text, in_word) : suffix_bytes(text, in_word);
    budget.scan(word);
    if (word == text.size()) return std::nullopt;
    const size_t at = from == Side::left ? word : text.size() - word;
    return ByteRange{at, at};  // the caller strips the space
  }
  const std::string_view part = separator.as_text().view();
  if (part.empty()) refuse("the separator is empty");
  const size_t at = (from == Side::left ? find_first : find_last)(text, part, budget);
  if (at == kNowhere) return std::nullopt;
  return ByteRange{at, at + part.size()};
}

Case case_for(Casing casing, std::optional<char32_t> previous, char32_t code) {
  switch (casing) {
    case Casing::lower:
      return Case::lower;
    case Casing::upper:
      return Case::upper;
    case Casing::folded:
      return Case::folded;
    case Casing::swapped:
      return is_lower(code) ? Case::upper : Case::lower;
    case Casing::sentence:
      return previous ? Case::lower : Case::title;
    case Casing::title:
      return previous && is_cased(*previous) ? Case::lower : Case::title;
    case Casing::jinja_title:
      break;
  }
  const bool starts_word =
      !previous || is_space(*previous) || std::u32string_view(U"-({[<").find(*previous) != kNowhere;
  return starts_word ? Case::upper : Case::lower;
}

}  // namespace

size_t find_first(std::string_view text, std::string_view part, Budget& budget) {
  if (part.empty()) return 0;
  if (part.size() > text.size()) return kNowhere;
  // Unlike std::string_view::find, this takes linear time on any input.
  const void* found = ::memmem(text.data(), text.size(), part.data(), part.size());
  const size_t at = found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
  budget.scan(std::min(at, text.size()) + part.size());
  return at;
}

size_t find_last(std::string_view text, std::string_view part, Budget& budget) {
  if (part.empty()) return text.size();
  for (size_t end = text.size(); end >= part.size(); --end) {
    if (text[end - 1] != part.back()) continue;
    budget.scan(part.size());
    if (!text.substr(0, end).ends_with(part)) continue;
    budget.scan(text.size() - end);
    return end - part.size();
  }
  budget.scan(text.size());
  return kNowhere;
}

size_t char_offset(std::string_view text, int64_t index, Budget& budget) {
  const bool from_end = index < 0;
  const size_t size = from_end ? suffix_bytes(text, [&](char32_t) { return index++ < 0; })
                               : prefix_bytes(text, [&](char32_t) { return index-- > 0; });
  budget.scan(size);
  return from_end ? text.size() - size : size;
}

Text strip(const Text& text, const Value& chars, Side side, Budget& budget) {
  const auto is_stripped = [&](char32_t code) {
    if (chars.is<None>()) return is_space(code);
    const std::string_view all = chars.as_text().view();
    budget.step(all.size() / 4);
    return prefix_bytes(all, [&](char32_t other) { return other != code; }) < all.size();
  };
  const size_t left = side == Side::right ? 0 : prefix_bytes(text.view(), is_stripped);
  const size_t right = side == Side::left ? 0 : suffix_bytes(text.view().substr(left), is_stripped);
  budget.scan(left + right);
  return text.substr(left, text.size() - left - right);
}

std::vector<Value> split(const Text& text, const Value& separator, int64_t max_splits, Side from,
                         Budget& budget) {
  std::vector<Value> pieces;
  for (Text rest = text;;) {
    if (separator.is<None>()) {
      rest = strip(rest, separator, from, budget);
      if (rest.empty()) break;
    }
    const std::optional<ByteRange> found = find_separator(rest.view(), separator, from, budget);
    if (!found || std::ssize(pieces) == max_splits) {
      add_piece(pieces, rest, budget);
      break;
    }
    const Text before = rest.substr(0, found->begin);
    const Text after = rest.substr(found->end);
    add_piece(pieces, from == Side::left ? before : after, budget);
    rest = from == Side::left ? after : before;
  }
  if (from == Side::right) std::ranges::reverse(pieces);
  return pieces;
}

std::vector<Value> split_lines(const Text& text, bool keep_ends, Budget& budget) {
  budget.scan(text.size());
  std::vector<Value> lines;
  for (Text rest = text; !rest.empty();) {
    const size_t size = prefix_bytes(rest.view(), [](char32_t c) { return !is_line_break(c); });
    const std::string_view tail = rest.view().substr(size);
    size_t end = size;
    if (!tail.empty()) end += tail.starts_with("\r\n") ? 2 : first_char(tail).size;
    add_piece(lines, rest.substr(0, keep_ends ? end : size), budget);
    rest = rest.substr(end);
  }
  return lines;
}

Text replace(const Text& text, const Text& old, const Text& with, int64_t count, Budget& budget) {
  TextBuilder out(budget);
  Text rest = text;
  int64_t done = 0;
  for (; done != count; ++done) {
    size_t at = find_first(rest.view(), old.view(), budget);
    if (old.empty() && done > 0) at = rest.empty() ? kNowhere : first_char(rest.view()).size;
    if (at == kNowhere) break;
    budget.step();
    out.append(rest.substr(0, at));
    out.append(with);
    rest = rest.substr(at + old.size());
  }
  if (done == 0) return text;
  out.append(rest);
  return out.finish(text.is_markup());
}

Text pad(const Text& text, int64_t width, const Text& fill, Side side, Budget& budget) {
  if (fill.size() > 4 || count_chars(fill.view()) != 1) refuse("the fill must be one character");
  budget.scan(text.size());
  const int64_t size = count_chars(text.view());
  if (width <= size) return text;
  const int64_t missing = width - size;
  int64_t left = side == Side::left ? missing : 0;
  if (side == Side::both) left = missing / 2 + (missing & width & 1);
  TextBuilder out(budget);
  out.repeat(fill.view(), left, fill.has_quoted());
  out.append(text);
  out.repeat(fill.view(), missing - left, fill.has_quoted());
  return out.finish(text.is_markup());
}

Text escape_html(const Text& text, Budget& budget) {
  if (text.is_markup()) return text;
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  TextBuilder out(budget);
  for (Text rest = text;;) {
    const size_t at = rest.view().find_first_of(kSpecial);
    out.append(rest.substr(0, at));
    if (at == kNowhere) return out.finish(true);
    out.append(kEntities[kSpecial.find(rest.view()[at])], rest.substr(at, 1).has_quoted());
    rest = rest.substr(at + 1);
  }
}

Text change_case(const Text& text, Casing casing, Budget& budget) {
  budget.step(text.size() / 4);
  budget.allocate(text.size() + sizeof(QuotedText));
  std::string changed;
  std::optional<char32_t> previous;
  for (std::string_view rest = text.view(); !rest.empty();) {
    const Utf8Char c = first_char(rest);
    rest.remove_prefix(c.size);
    const Case wanted = case_for(casing, previous, c.code);
    const bool is_final_sigma = c.code == U'Σ' && wanted == Case::lower && previous &&
                                is_cased(*previous) &&
                                (rest.empty() || !is_cased(first_char(rest).code));
    append_in_case(changed, is_final_sigma ? U'ς' : c.code, wanted);
    previous = c.code;
  }
  return {std::move(changed), text.has_quoted()};
}

bool is_all_in_case(const Text& text, bool upper, Budget& budget) {
  budget.scan(text.size());
  bool found = false;
  const size_t size = prefix_bytes(text.view(), [&](char32_t code) {
    found |= is_cased(code);
    return !(upper ? is_lower(code) : is_upper(code));
  });
  return found && size == text.size();
}

}  // namespace sfi::jinja
