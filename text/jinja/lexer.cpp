#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "text/jinja/unicode.h"

namespace sfi::jinja {
namespace {

using Kind = Lexeme::Kind;

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kMaxNameBytes = 200;
constexpr std::string_view kDigits = "0123456789";

// With "\n" for every kind of line end, and without the last.
std::string normalise_lines(std::string_view source) {
  std::string normal;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i).starts_with("\r\n")) continue;
    normal += source[i] == '\r' ? '\n' : source[i];
  }
  if (normal.ends_with('\n')) normal.pop_back();
  return normal;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Lexeme> run() {
    for (size_t tag = find_tag(); tag != kNowhere; tag = find_tag()) {
      const char type = source_[tag + 1];
      const std::optional<size_t> raw = after_word(tag, "raw");
      read_text_before(tag);
      if (raw && (has(*raw, "%}") || has(*raw, "-%}"))) {
        read_raw(*raw);
      } else if (type == '#') {
        skip_comment();
      } else {
        read_code(type == '%' ? "{%" : "{{", type == '%' ? "%}" : "}}");
      }
    }
    if (at_ < source_.size()) add(Kind::text, source_.substr(at_));
    add(Kind::end, "");
    return std::move(lexemes_);
  }

 private:
  bool has(size_t at, std::string_view text) const { return source_.substr(at).starts_with(text); }
  bool has_any(size_t at, std::string_view all) const {
    return at < source_.size() && all.find(source_[at]) != kNowhere;
  }
  size_t after_space(size_t at) const { return at + prefix_bytes(source_.substr(at), is_space); }
  size_t after_opening(size_t tag) const { return tag + 2 + size_t{has_any(tag + 2, "+-")}; }
  void add(Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line_});
  }

  void move_to(size_t at) {
    line_ += static_cast<int>(std::ranges::count(source_.substr(at_, at - at_), '\n'));
    at_ = at;
  }

  size_t find_tag() const {
    size_t tag = source_.find('{', at_);
    while (tag != kNowhere && !has_any(tag + 1, "{%#")) tag = source_.find('{', tag + 1);
    return tag;
  }

  // Where the rest of a block tag starts, if it begins with `word`.
  std::optional<size_t> after_word(size_t tag, std::string_view word) const {
    const size_t start = after_space(after_opening(tag));
    if (!has(tag, "{%") || !has(start, word)) return std::nullopt;
    return after_space(start + word.size());
  }

  // Also reads the tag's opening, which says how much white space goes.
  void read_text_before(size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    if (has(tag + 2, "-")) {
      text.remove_suffix(suffix_bytes(text, is_space));
    } else if (!has(tag + 2, "+") && !has(tag, "{{")) {
      const size_t indent = suffix_bytes(text, [](char32_t c) { return c != '\n' && is_space(c); });
      if (indent == tag || source_[tag - indent - 1] == '\n') text.remove_suffix(indent);
    }
    if (!text.empty()) add(Kind::text, text);
    move_to(after_opening(tag));
  }

  // Reads `closing` if it starts at `at`, with its sign and the white space that it removes.
  bool read_closing(size_t at, std::string_view closing) {
    const bool is_block = closing != "}}";
    if (has(at, "-") && has(at + 1, closing)) {
      move_to(after_space(at + 3));
    } else if (is_block && has(at, "+") && has(at + 1, closing)) {
      move_to(at + 3);
    } else if (has(at, closing)) {
      move_to(at + 2 + size_t{is_block && has(at + 2, "\n")});
    } else {
      return false;
    }
    return true;
  }

  void skip_comment() {
    for (size_t at = at_; !read_closing(at, "#}"); ++at) {
      if (at == source_.size()) refuse_at(line_, "a comment has no end");
    }
  }

  void read_raw(size_t closing) {
    move_to(has(closing, "-") ? after_space(closing + 3) : closing + 2);
    for (size_t tag = source_.find("{%", at_); tag != kNowhere; tag = source_.find("{%", tag + 1)) {
      const std::optional<size_t> end = after_word(tag, "endraw");
      if (!end || !has(*end + size_t{has_any(*end, "+-")}, "%}")) continue;
      read_text_before(tag);
      read_closing(*end, "%}");
      return;
    }
    refuse_at(line_, "'raw' has no 'endraw'");
  }

  void read_code(std::string_view opening, std::string_view closing) {
    add(Kind::symbol, opening);
    const int first_line = line_;
    for (int num_open = 0;;) {
      move_to(after_space(at_));
      if (at_ == source_.size()) refuse_at(first_line, "'{}' has no end", opening);
      if (const int line = line_; num_open <= 0 && read_closing(at_, closing)) {
        lexemes_.push_back({Kind::symbol, std::string(closing), line});
        return;
      }
      num_open += int{has_any(at_, "([{")} - int{has_any(at_, ")]}")};
      if (has_any(at_, kDigits)) {
        read_number();
      } else if (has_any(at_, "'\"")) {
        read_string();
      } else {
        read_name_or_symbol();
      }
    }
  }

  size_t after_digits(size_t at, std::string_view digits = kDigits) const {
    while (has_any(at, digits) || (has(at, "_") && has_any(at + 1, digits))) ++at;
    return at;
  }

  void read_number() {
    const bool has_base = has(at_, "0") && has_any(at_ + 1, "bBoOxX");
    const size_t whole =
        has_base ? after_digits(at_ + 2, "0123456789abcdefABCDEF") : after_digits(at_);
    size_t end = whole;
    if (!has_base && source_[at_ - 1] != '.') {  // in `a.0.1`, both are indexes
      if (has(end, ".") && has_any(end + 1, kDigits)) end = after_digits(end + 1);
      const size_t exponent = end + 1 + size_t{has_any(end + 1, "+-")};
      if (has_any(end, "eE") && has_any(exponent, kDigits)) end = after_digits(exponent);
    }
    add(end == whole ? Kind::integer : Kind::real, source_.substr(at_, end - at_));
    std::erase(lexemes_.back().text, '_');
    move_to(end);
  }

  void read_string() {
    std::string text;
    size_t at = at_ + 1;
    while (!has(at, source_.substr(at_, 1))) {
      if (at + 1 >= source_.size()) refuse_at(line_, "a string has no end");
      if (source_[at] == '\\') {
        at = read_escape(at + 1, text);
      } else {
        text += source_[at++];
      }
    }
    add(Kind::string, text);
    move_to(at + 1);
  }

  // `at` is just after the backslash. Returns where the escape ends.
  size_t read_escape(size_t at, std::string& text) const {
    const Utf8Char c = first_char(source_.substr(at));
    const size_t named = std::string_view("\\'\"abfnrtv").find(source_[at]);
    const size_t hex = std::string_view("xuU").find(source_[at]);
    if (hex != kNowhere || has_any(at, "01234567")) {
      const std::string_view digits =
          hex == kNowhere ? source_.substr(at, 3) : source_.substr(at + 1, size_t{2} << hex);
      uint32_t code = 0;
      const char* end =
          std::from_chars(digits.begin(), digits.end(), code, hex == kNowhere ? 8 : 16).ptr;
      if ((hex != kNowhere && end - digits.begin() != 2 << hex) || code > 0x10FFFF ||
          (code >= 0xD800 && code < 0xE000)) {
        refuse_at(line_, "a string has an escape that is not a character");
      }
      append_char(text, code);
      return end - source_.data();
    }
    if (c.code == 'N') refuse_at(line_, "the escape \\N is not supported");
    if (named != kNowhere) {
      text += "\\'\"\a\b\f\n\r\t\v"[named];
    } else if (c.code >= 0x80) {
      text += python_escape(c.code);  // as Jinja does, by an accident of its decoding
    } else if (c.code != '\n') {
      text += source_.substr(at - 1, 2);
    }
    return at + c.size;
  }

  void read_name_or_symbol() {
    const std::string_view rest = source_.substr(at_);
    size_t size = prefix_bytes(rest, [](char32_t c) { return c == '_' || is_alphanumeric(c); });
    if (size > kMaxNameBytes) {
      refuse_at(line_, "a name is over the size limit of {} bytes", kMaxNameBytes);
    }
    const Kind kind = size > 0 ? Kind::name : Kind::symbol;
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest.starts_with(pair)) size = 2;
    }
    if (size == 0 && has_any(at_, "+-*/%~[](){}<>=.:|,")) size = 1;
    if (size == 0) {
      refuse_at(line_, "unexpected '{}'", printable(rest.substr(0, first_char(rest).size)));
    }
    add(kind, rest.substr(0, size));
    move_to(at_ + size);
  }

  std::string_view source_;
  size_t at_ = 0;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(normalise_lines(source)).run(); }

}  // namespace sfi::jinja
