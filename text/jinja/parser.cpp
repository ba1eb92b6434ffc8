#include "text/jinja/parser.h"

#include <fmt/format.h>

#include <algorithm>

#include "text/jinja/expression_parser.h"
#include "text/jinja/names.h"

namespace sfi::jinja {
namespace {

using Kind = Statement::Kind;

bool is_target(const Expression& target) {
  if (target.kind == Expression::Kind::tuple)
    return std::ranges::all_of(target.operands, is_target);
  return target.kind == Expression::Kind::variable || target.kind == Expression::Kind::attribute;
}

class Parser {
 public:
  explicit Parser(std::string_view source) : cursor_(lex(source)), expressions_(cursor_) {}

  // Reads up to the name of one of the tags `ends`, or to the end if there are none.
  Block block(std::initializer_list<std::string_view> ends) {
    const Cursor::Level level(cursor_);
    Block statements;
    while (cursor_.peek().kind != Lexeme::Kind::end) {
      Statement statement{.line = cursor_.line()};
      if (cursor_.skip("{%")) {
        if (std::ranges::any_of(ends, [&](auto end) { return cursor_.sees(end); }))
          return statements;
        read_tag(statement);
        cursor_.require("%}");
      } else if (cursor_.skip("{{")) {
        statement.expressions.push_back(expressions_.bare_tuple());
        cursor_.require("}}");
      } else {
        statement.expressions.push_back(
            expressions_.named(Expression::Kind::constant, cursor_.next().text));
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) cursor_.reject_as_not(fmt::format("'{}'", *ends.begin()));
    return statements;
  }

 private:
  void read_tag(Statement& statement) {
    const std::string& tag = cursor_.require_name();
    if (tag == "if") return read_if(statement);
    if (tag == "for") return read_for(statement);
    if (tag == "set") return read_set(statement);
    if (tag == "macro") return read_macro(statement);
    if (tag == "call") return read_call(statement);
    if (tag == "with") return read_with(statement);
    if (tag == "filter") {
      statement.kind = Kind::filter_block;
      statement.expressions.push_back(filters(expressions_.filter(body_variable())));
      read_last_body(statement, "endfilter");
    } else if (tag == "generation") {  // marks the assistant's text, for training
      statement.kind = Kind::with;
      read_last_body(statement, "endgeneration");
    } else if (tag == "print") {
      statement.expressions.push_back(expressions_.expression());
    } else if (tag == "break" || tag == "continue") {
      if (!in_loop_) refuse_at(statement.line, "'{}' is outside a loop", tag);
      statement.kind = tag == "break" ? Kind::loop_break : Kind::loop_continue;
    } else {
      const bool is_stray = tag.starts_with("end") || tag == "else" || tag == "elif";
      refuse_at(statement.line, "the tag '{}' is {}", tag,
                is_stray ? "out of place" : "not supported");
    }
  }

  void read_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    cursor_.skip(":");
    cursor_.require("%}");
    statement.blocks.push_back(block(ends));
  }

  void read_last_body(Statement& statement, std::string_view end) {
    read_body(statement, {end});
    cursor_.next();
  }

  Expression condition() { return expressions_.bare_tuple(&ExpressionParser::disjunction); }

  Expression target() {
    Expression result = expressions_.bare_tuple(&ExpressionParser::primary);
    if (!is_target(result)) refuse_at(result.line, "only names can be assigned to");
    return result;
  }

  Expression body_variable() const {
    return expressions_.named(Expression::Kind::variable, std::string(kBodyVariable));
  }

  Expression filters(Expression input) {
    while (cursor_.skip("|")) input = expressions_.filter(std::move(input));
    return input;
  }

  void read_if(Statement& statement) {
    statement.kind = Kind::branch;
    do {
      statement.expressions.push_back(condition());
      read_body(statement, {"endif", "elif", "else"});
    } while (cursor_.skip("elif"));
    if (cursor_.next().text == "else") read_last_body(statement, "endif");
  }

  void read_for(Statement& statement) {
    statement.kind = Kind::loop;
    statement.expressions.push_back(target());
    cursor_.require("in");
    statement.expressions.push_back(condition());
    if (cursor_.skip("if")) statement.expressions.push_back(expressions_.expression());
    statement.recursive = cursor_.skip("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    read_body(statement, {"endfor", "else"});
    in_loop_ = was_in_loop && !statement.recursive;
    if (cursor_.next().text == "else") read_last_body(statement, "endfor");
    in_loop_ = was_in_loop;
    statement.blocks.resize(2);
  }

  void read_set(Statement& statement) {
    if (cursor_.sees(".", 1)) {
      Expression owner = expressions_.named(Expression::Kind::variable, cursor_.require_name());
      cursor_.next();
      Expression member = expressions_.named(Expression::Kind::attribute, cursor_.require_name());
      expressions_.add_operand(member, std::move(owner));
      statement.expressions.push_back(std::move(member));
    } else {
      statement.expressions.push_back(target());
    }
    statement.kind = cursor_.skip("=") ? Kind::set : Kind::set_block;
    if (statement.kind == Kind::set)
      return statement.expressions.push_back(expressions_.bare_tuple());
    statement.expressions.push_back(filters(body_variable()));
    read_last_body(statement, "endset");
  }

  void read_with(Statement& statement) {
    statement.kind = Kind::with;
    while (!cursor_.sees("%}")) {
      if (!statement.expressions.empty()) cursor_.require(",");
      statement.expressions.push_back(target());
      cursor_.require("=");
      statement.expressions.push_back(expressions_.expression());
    }
    read_last_body(statement, "endwith");
  }

  void read_parameters(Statement& statement) {
    cursor_.require("(");
    while (!cursor_.skip(")")) {
      if (statement.expressions.size() > 1) cursor_.require(",");
      Expression parameter = expressions_.named(Expression::Kind::named, cursor_.require_name());
      if (cursor_.skip("=")) expressions_.add_operand(parameter, expressions_.expression());
      statement.expressions.push_back(std::move(parameter));
    }
  }

  void read_macro_body(Statement& statement, std::string_view end) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    read_last_body(statement, end);
    in_loop_ = was_in_loop;
    const auto reads = [&](std::string_view name) {
      return reads_variable(statement.blocks[0], name) &&
             std::none_of(statement.expressions.begin() + 1, statement.expressions.end(),
                          [&](const Expression& parameter) { return parameter.name() == name; });
    };
    statement.reads_varargs = reads("varargs");
    statement.reads_kwargs = reads("kwargs");
    statement.reads_caller = reads("caller");
  }

  void read_macro(Statement& statement) {
    statement.kind = Kind::macro;
    statement.expressions.push_back(
        expressions_.named(Expression::Kind::variable, cursor_.require_name()));
    read_parameters(statement);
    read_macro_body(statement, "endmacro");
  }

  void read_call(Statement& statement) {
    statement.kind = Kind::call_block;
    statement.expressions.emplace_back();
    if (cursor_.sees("(")) read_parameters(statement);
    statement.expressions[0] = expressions_.expression();
    if (statement.expressions[0].kind != Expression::Kind::call) {
      refuse_at(statement.line, "'call' needs a call");
    }
    read_macro_body(statement, "endcall");
  }

  Cursor cursor_;
  ExpressionParser expressions_;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::string_view source) { return Parser(source).block({}); }

}  // namespace sfi::jinja
