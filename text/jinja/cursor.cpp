#include "text/jinja/cursor.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/utf8.h"

namespace sfi::jinja {
namespace {

constexpr int kMaxNesting = 100;

}  // namespace

Cursor::Level::Level(Cursor& cursor) : cursor_(cursor) {
  if (cursor.depth_ == kMaxNesting) {
    refuse_at(cursor.line(), "it nests past the depth limit of {} levels", kMaxNesting);
  }
  ++cursor.depth_;
}

const Lexeme& Cursor::peek(size_t ahead) const {
  return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& Cursor::next() {
  const Lexeme& current = peek();
  ++at_;
  return current;
}

bool Cursor::sees(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::name || lexeme.kind == Lexeme::Kind::symbol) &&
         lexeme.text == word;
}

bool Cursor::skip(std::string_view word) {
  if (!sees(word)) return false;
  ++at_;
  return true;
}

void Cursor::require(std::string_view word) {
  if (!skip(word)) reject_as_not(fmt::format("'{}'", word));
}

const std::string& Cursor::require_name() {
  if (peek().kind != Lexeme::Kind::name) reject_as_not("a name");
  return next().text;
}

void Cursor::reject_as_not(std::string_view wanted) const {
  const std::string found = peek().kind == Lexeme::Kind::end
                                ? "the end of the template"
                                : "'" + printable(excerpt(peek().text)) + "'";
  refuse_at(line(), "expected {}, not {}", wanted, found);
}

}  // namespace sfi::jinja
