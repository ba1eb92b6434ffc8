// The place that the parsers have reached among the lexemes.
#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"

namespace sfi::jinja {

class Cursor {
 public:
  // One level of a parser's recursion, while it lives.
  class Level {
   public:
    explicit Level(Cursor& cursor);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --cursor_.depth_; }

   private:
    Cursor& cursor_;
  };

  explicit Cursor(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& next();
  int line() const { return peek().line; }

  // These match a name or a symbol, never a string or text.
  bool sees(std::string_view word, size_t ahead = 0) const;
  bool skip(std::string_view word);
  void require(std::string_view word);
  const std::string& require_name();

  // Throws "line LINE: expected WANTED, not LEXEME".
  [[noreturn]] void reject_as_not(std::string_view wanted) const;

 private:
  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace sfi::jinja
