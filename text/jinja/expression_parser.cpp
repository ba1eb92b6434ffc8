#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace sfi::jinja {
namespace {

using Kind = Expression::Kind;

constexpr int kMaxHeight = 300;

}  // namespace

template <typename... Operands>
Expression ExpressionParser::make(Kind kind, Operands... operands) const {
  Expression made{.kind = kind, .line = cursor_.line()};
  (add_operand(made, std::move(operands)), ...);
  return made;
}

Expression ExpressionParser::constant(Value value) const {
  return {.kind = Kind::constant, .line = cursor_.line(), .value = std::move(value)};
}

Expression ExpressionParser::named(Kind kind, std::string name) const {
  return {.kind = kind, .line = cursor_.line(), .value = Value::text(std::move(name))};
}

void ExpressionParser::add_operand(Expression& parent, Expression operand) const {
  if (operand.height == kMaxHeight) {
    refuse_at(cursor_.line(), "an expression passes the depth limit of {}", kMaxHeight);
  }
  parent.height = std::max(parent.height, operand.height + 1);
  parent.operands.push_back(std::move(operand));
}

template <typename ReadOne>
void ExpressionParser::read_separated(std::string_view closing, ReadOne read_one) {
  while (!cursor_.skip(closing)) {
    read_one();
    if (!cursor_.skip(",")) return cursor_.require(closing);
  }
}

const ExpressionParser::Symbol* ExpressionParser::skip_any(std::span<const Symbol> symbols) {
  for (const Symbol& symbol : symbols) {
    if (cursor_.skip(symbol.text)) return &symbol;
  }
  return nullptr;
}

Expression ExpressionParser::bare_tuple(Expression (ExpressionParser::*element)()) {
  Expression first = (this->*element)();
  if (!cursor_.sees(",")) return first;
  Expression tuple = make(Kind::tuple, std::move(first));
  while (cursor_.skip(",") && !cursor_.sees(")") && !cursor_.sees("}}") && !cursor_.sees("%}")) {
    add_operand(tuple, (this->*element)());
  }
  return tuple;
}

Expression ExpressionParser::expression() {
  const Cursor::Level level(cursor_);
  Expression result = disjunction();
  while (cursor_.skip("if")) {
    result = make(Kind::conditional, std::move(result), disjunction());
    if (cursor_.skip("else")) add_operand(result, expression());
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (cursor_.skip("or")) result = make(Kind::logical_or, std::move(result), conjunction());
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (cursor_.skip("and")) result = make(Kind::logical_and, std::move(result), negation());
  return result;
}

Expression ExpressionParser::negation() {
  if (!cursor_.skip("not")) return comparison();
  const Cursor::Level level(cursor_);
  return make(Kind::logical_not, negation());
}

Expression ExpressionParser::comparison() {
  static constexpr Symbol kSymbols[] = {{"==", Operator::equal},  {"!=", Operator::not_equal},
                                        {"<", Operator::less},    {"<=", Operator::less_equal},
                                        {">", Operator::greater}, {">=", Operator::greater_equal},
                                        {"in", Operator::in}};
  Expression chain = make(Kind::comparison, arithmetic(0));
  while (true) {
    const bool negated = cursor_.sees("in", 1) && cursor_.skip("not");
    const Symbol* symbol = skip_any(kSymbols);
    if (symbol == nullptr) break;
    chain.operators.push_back(negated ? Operator::not_in : symbol->op);
    add_operand(chain, arithmetic(0));
  }
  return std::move(chain.operators.empty() ? chain.operands[0] : chain);
}

Expression ExpressionParser::arithmetic(size_t precedence) {
  static constexpr Symbol kSums[] = {{"+", Operator::add}, {"-", Operator::subtract}};
  static constexpr Symbol kJoins[] = {{"~", Operator::join}};
  static constexpr Symbol kProducts[] = {{"*", Operator::multiply},
                                         {"/", Operator::divide},
                                         {"//", Operator::floor_divide},
                                         {"%", Operator::modulo}};
  static constexpr Symbol kPowers[] = {{"**", Operator::power}};
  static constexpr std::span<const Symbol> kLevels[] = {kSums, kJoins, kProducts, kPowers};
  if (precedence == std::size(kLevels)) return filtered();
  Expression result = arithmetic(precedence + 1);
  while (const Symbol* symbol = skip_any(kLevels[precedence])) {
    result = make(Kind::arithmetic, std::move(result), arithmetic(precedence + 1));
    result.operators = {symbol->op};
  }
  return result;
}

Expression ExpressionParser::filtered() {
  Expression result = unary();
  while (true) {
    if (cursor_.skip("|")) {
      result = filter(std::move(result));
    } else if (cursor_.skip("is")) {
      result = test(std::move(result));
    } else if (cursor_.sees("(")) {
      result = make(Kind::call, std::move(result));
      read_arguments(result);
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::unary() {
  if (!cursor_.sees("-") && !cursor_.sees("+")) return postfix(primary());
  const Cursor::Level level(cursor_);
  const Kind kind = cursor_.next().text == "-" ? Kind::negative : Kind::positive;
  return make(kind, unary());
}

Expression ExpressionParser::primary() {
  const Lexeme::Kind kind = cursor_.peek().kind;
  if (kind == Lexeme::Kind::integer || kind == Lexeme::Kind::real) return number();
  if (cursor_.skip("true") || cursor_.skip("True")) return constant(Value::boolean(true));
  if (cursor_.skip("false") || cursor_.skip("False")) return constant(Value::boolean(false));
  if (cursor_.skip("none") || cursor_.skip("None")) return constant(Value::none());
  if (kind == Lexeme::Kind::name) return named(Kind::variable, cursor_.next().text);
  if (kind == Lexeme::Kind::string) {
    std::string text;
    while (cursor_.peek().kind == Lexeme::Kind::string) text += cursor_.next().text;
    return constant(Value::text(std::move(text)));
  }
  if (cursor_.skip("(")) {
    Expression inner = cursor_.sees(")") ? make(Kind::tuple) : bare_tuple();
    cursor_.require(")");
    return inner;
  }
  if (cursor_.skip("[")) {
    Expression list = make(Kind::list);
    read_separated("]", [&] { add_operand(list, expression()); });
    return list;
  }
  if (!cursor_.skip("{")) cursor_.reject_as_not("an expression");
  Expression dict = make(Kind::dict);
  read_separated("}", [&] {
    add_operand(dict, expression());
    cursor_.require(":");
    add_operand(dict, expression());
  });
  return dict;
}

Expression ExpressionParser::number() {
  const std::string_view text = cursor_.peek().text;
  const auto read = [&](auto number, size_t start, auto... base) {
    const auto [end, error] = std::from_chars(text.begin() + start, text.end(), number, base...);
    if (error != std::errc() || end != text.end()) cursor_.reject_as_not("a number of 64 bits");
    cursor_.next();
    return number;
  };
  if (cursor_.peek().kind == Lexeme::Kind::real) return constant(Value::real(read(0.0, 0)));
  int base = 10;
  for (const auto& [letters, its_base] : {std::pair{"bB", 2}, {"oO", 8}, {"xX", 16}}) {
    if (text.find_first_of(letters) == 1) base = its_base;
  }
  return constant(Value::integer(read(int64_t{0}, base == 10 ? 0 : 2, base)));
}

Expression ExpressionParser::postfix(Expression owner) {
  while (true) {
    if (cursor_.sees("(")) {
      owner = make(Kind::call, std::move(owner));
      read_arguments(owner);
    } else if (cursor_.skip("[")) {
      owner = subscript(std::move(owner));
      cursor_.require("]");
    } else if (!cursor_.skip(".")) {
      return owner;
    } else if (cursor_.peek().kind == Lexeme::Kind::integer) {
      owner = make(Kind::item, std::move(owner), number());
    } else {
      owner = make(Kind::attribute, std::move(owner));
      owner.value = Value::text(cursor_.require_name());
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  const auto bound = [&] {
    return cursor_.sees(":") || cursor_.sees("]") ? constant(Value::none()) : expression();
  };
  Expression result = make(Kind::item, std::move(owner), bound());
  if (!cursor_.skip(":")) return result;
  result.kind = Kind::slice;
  add_operand(result, bound());
  add_operand(result, cursor_.skip(":") ? bound() : constant(Value::none()));
  return result;
}

Expression ExpressionParser::filter(Expression input) {
  Expression result = make(Kind::builtin, std::move(input));
  const std::string& name = cursor_.require_name();
  result.builtin = find_filter(name);
  if (result.builtin == nullptr) {
    refuse_at(result.line, "the filter '{}' is not supported", name);
  }
  if (cursor_.sees("(")) read_arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression input) {
  const bool negated = cursor_.skip("not");
  Expression result = make(Kind::builtin, std::move(input));
  const std::string& name = cursor_.require_name();
  result.builtin = find_test(name);
  if (result.builtin == nullptr) {
    refuse_at(result.line, "the test '{}' is not supported", name);
  }
  const bool has_operand =
      cursor_.peek().kind != Lexeme::Kind::symbol || cursor_.sees("[") || cursor_.sees("{");
  if (cursor_.sees("(")) {
    read_arguments(result);
  } else if (has_operand && !cursor_.sees("else") && !cursor_.sees("or") && !cursor_.sees("and")) {
    add_operand(result, postfix(primary()));
  }
  return negated ? make(Kind::logical_not, std::move(result)) : std::move(result);
}

void ExpressionParser::read_arguments(Expression& call) {
  cursor_.require("(");
  read_separated(")", [&] {
    if (cursor_.sees("*") || cursor_.sees("**")) {
      const Kind kind = cursor_.next().text == "*" ? Kind::spread : Kind::spread_named;
      add_operand(call, make(kind, expression()));
    } else if (cursor_.sees("=", 1)) {
      Expression argument = named(Kind::named, cursor_.require_name());
      cursor_.next();
      add_operand(argument, expression());
      add_operand(call, std::move(argument));
    } else {
      add_operand(call, expression());
    }
  });
}

}  // namespace sfi::jinja
