#include "text/jinja/names.h"

#include <set>

#include "common/utf8.h"
#include "text/jinja/lexer.h"

namespace sfi::jinja {
namespace {

using Kind = Expression::Kind;
using Names = std::set<std::string_view>;

template <typename Visit>
void walk(const Expression& expression, const Visit& visit) {
  visit(expression);
  for (const Expression& operand : expression.operands) walk(operand, visit);
}

template <typename Visit>
void walk(const Block& block, const Visit& visit) {
  for (const Statement& statement : block) {
    for (const Expression& expression : statement.expressions) walk(expression, visit);
    for (const Block& inner : statement.blocks) walk(inner, visit);
  }
}

// The names that appear anywhere other than as a callee. The template may define these itself (a
// macro or a parameter) or guard them with `is defined`, so a call to one is not refused.
Names names_not_only_called(const Block& program) {
  Names names = {"caller", "loop", "namespace"};
  const Expression* callee = nullptr;
  walk(program, [&](const Expression& expression) {
    const bool is_name = expression.kind == Kind::variable || expression.kind == Kind::named;
    if (is_name && &expression != callee) names.insert(expression.name());
    if (expression.kind == Kind::call) callee = &expression.operands.front();
  });
  return names;
}

// The attributes that the template gives to namespaces and dicts.
void add_own_members(const Block& block, Names& members) {
  for (const Statement& statement : block) {
    if (statement.kind == Statement::Kind::set &&
        statement.expressions[0].kind == Kind::attribute) {
      members.insert(statement.expressions[0].name());
    }
    for (const Block& inner : statement.blocks) add_own_members(inner, members);
  }
}

Names own_members(const Block& program) {
  Names members;
  add_own_members(program, members);
  walk(program, [&](const Expression& expression) {
    if (expression.kind == Kind::named) members.insert(expression.name());
    if (expression.kind != Kind::dict) return;
    for (size_t i = 0; i < expression.operands.size(); i += 2) {
      const Expression& key = expression.operands[i];
      if (key.kind == Kind::constant && key.value.is<Text>()) members.insert(key.name());
    }
  });
  return members;
}

void require(bool supported, std::string_view what, const Expression& name) {
  if (supported) return;
  refuse_at(name.line, "the {} '{}' is not supported", what, printable(excerpt(name.name())));
}

void check_passed_name(const Expression& filter) {
  const std::string_view name = filter.builtin->name;
  const bool takes_test = name.starts_with("select") || name.starts_with("reject");
  const size_t place = name.ends_with("attr") ? 2 : 1;
  if ((!takes_test && name != "map") || place >= filter.operands.size()) return;
  const Expression& passed = filter.operands[place];
  if (passed.kind != Kind::constant || !passed.value.is<Text>()) return;
  require((takes_test ? find_test : find_filter)(passed.name()) != nullptr,
          takes_test ? "test" : "filter", passed);
}

}  // namespace

bool reads_variable(const Block& block, std::string_view name) {
  bool found = false;
  walk(block, [&](const Expression& expression) {
    found |= expression.kind == Kind::variable && expression.name() == name;
  });
  return found;
}

void check_names(const Block& program) {
  const Names variables = names_not_only_called(program);
  const Names members = own_members(program);
  walk(program, [&](const Expression& expression) {
    if (expression.kind == Kind::builtin) check_passed_name(expression);
    if (expression.kind != Kind::call) return;
    const Expression& callee = expression.operands[0];
    if (callee.kind == Kind::variable) {
      require(variables.contains(callee.name()) || find_global(callee.name()) != nullptr,
              "function", callee);
    } else if (callee.kind == Kind::attribute) {
      require(members.contains(callee.name()) || is_method_name(callee.name()), "method", callee);
    }
  });
}

}  // namespace sfi::jinja
