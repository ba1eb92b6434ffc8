#pragma once

#include <span>
#include <string>

#include "text/jinja/cursor.h"
#include "text/jinja/syntax.h"

namespace sfi::jinja {

// Recursive descent, with Jinja's precedence. Refuses a filter or test that we lack.
class ExpressionParser {
 public:
  explicit ExpressionParser(Cursor& cursor) : cursor_(cursor) {}

  // `a`, or `a if b else c`.
  Expression expression();
  // The former alone.
  Expression disjunction();
  // One `element`, or a tuple of them without brackets.
  Expression bare_tuple(Expression (ExpressionParser::*element)() = &ExpressionParser::expression);
  // A literal, a name, or anything in brackets.
  Expression primary();
  // A filter's name and arguments.
  Expression filter(Expression input);
  Expression named(Expression::Kind kind, std::string name) const;
  void add_operand(Expression& parent, Expression operand) const;

 private:
  struct Symbol {
    std::string_view text;
    Operator op;
  };

  template <typename... Operands>
  Expression make(Expression::Kind kind, Operands... operands) const;
  Expression constant(Value value) const;
  template <typename ReadOne>
  void read_separated(std::string_view closing, ReadOne read_one);
  const Symbol* skip_any(std::span<const Symbol> symbols);

  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t precedence);
  Expression filtered();
  Expression unary();
  Expression number();
  Expression postfix(Expression owner);
  Expression subscript(Expression owner);
  Expression test(Expression input);
  void read_arguments(Expression& call);

  Cursor& cursor_;
};

}  // namespace sfi::jinja
