#include "common/error.h"
#include "text/jinja/access.h"
#include "text/jinja/evaluator.h"

namespace sfi::jinja {

using Kind = Expression::Kind;

Evaluator::~Evaluator() {
  for (const auto& space : namespaces_) space->clear();
}

Value Evaluator::evaluate(const Expression& expression, Scope& scope) {
  const Budget::Level level(budget_);
  line_ = expression.line;
  switch (expression.kind) {
    case Kind::constant:
      return expression.value;
    case Kind::variable:
      return variable(expression.name(), scope);
    case Kind::list:
    case Kind::tuple:
    case Kind::dict:
      return evaluate_container(expression, scope);
    case Kind::attribute:
    case Kind::item:
    case Kind::slice:
      return evaluate_access(expression, scope);
    case Kind::call:
    case Kind::builtin:
      return evaluate_call(expression, scope);
    case Kind::negative:
    case Kind::positive:
    case Kind::arithmetic:
      return evaluate_arithmetic(expression, scope);
    case Kind::comparison:
      return evaluate_comparison(expression, scope);
    case Kind::logical_not:
    case Kind::logical_and:
    case Kind::logical_or:
    case Kind::conditional:
      return evaluate_logic(expression, scope);
    case Kind::named:
    case Kind::spread:
    case Kind::spread_named:
      break;
  }
  return evaluate(expression.operands[0], scope);
}

Value Evaluator::variable(std::string_view name, Scope& scope) {
  if (const Value* found = scope.find(name, budget_)) return *found;
  if (const Value* found = variables_.find(name)) return *found;
  if (const Builtin* global = find_global(name)) return bind(*global, Value(), budget_);
  if (name != "namespace") return Value(Undefined{name});
  return make_function([this](const Arguments& given) { return make_namespace(given); }, budget_);
}

Value Evaluator::make_namespace(const Arguments& arguments) {
  const Value members = invoke(*find_global("dict"), Value(), arguments, budget_);
  const auto space = namespaces_.emplace_back(std::make_shared<Namespace>());
  for (const auto& [name, value] : members.get<Dict>()->entries()) {
    space->set(name.as_text(), value, budget_);
  }
  return Value(space);
}

Value Evaluator::evaluate_container(const Expression& expression, Scope& scope) {
  std::vector<Value> values;
  values.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
  if (expression.kind != Kind::dict) {
    return make_list(std::move(values), budget_,
                     expression.kind == Kind::list ? List::Type::list : List::Type::tuple);
  }
  Dict::Entries entries;
  for (size_t i = 0; i < values.size(); i += 2) entries.emplace_back(values[i], values[i + 1]);
  return make_dict(std::move(entries), budget_);
}

Value Evaluator::evaluate_access(const Expression& expression, Scope& scope) {
  const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
  const Value owner = operand(0);
  if (expression.kind == Kind::slice) {
    const Slice slice{slice_bound(operand(1)), slice_bound(operand(2)),
                      slice_bound(operand(3)).value_or(1)};
    return get_slice(owner, slice, budget_);
  }
  const bool is_item = expression.kind == Kind::item;
  Value found = is_item ? get_item(owner, operand(1), budget_)
                        : get_attribute(owner, expression.name(), budget_);
  const Value& key = is_item ? expression.operands[1].value : expression.value;
  if (found.is<Undefined>() && key.is<Text>()) return Value(Undefined{key.as_text().view()});
  return found;
}

Value Evaluator::evaluate_arithmetic(const Expression& expression, Scope& scope) {
  const Value left = evaluate(expression.operands[0], scope);
  if (expression.kind == Kind::arithmetic) {
    return calculate(expression.operators[0], left, evaluate(expression.operands[1], scope),
                     budget_);
  }
  if (!left.is_number()) left.reject_as_not("a number");
  const Value sign = Value::integer(expression.kind == Kind::negative ? -1 : 1);
  return calculate(Operator::multiply, left, sign, budget_);
}

Value Evaluator::evaluate_comparison(const Expression& expression, Scope& scope) {
  Value left = evaluate(expression.operands[0], scope);
  for (size_t i = 0; i < expression.operators.size(); ++i) {
    Value right = evaluate(expression.operands[i + 1], scope);
    if (!compare(expression.operators[i], left, right, budget_)) return Value::boolean(false);
    left = std::move(right);
  }
  return Value::boolean(true);
}

Value Evaluator::evaluate_logic(const Expression& expression, Scope& scope) {
  const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
  if (expression.kind == Kind::conditional) {
    if (operand(1).truthy()) return operand(0);
    return expression.operands.size() > 2 ? operand(2) : Value();
  }
  Value left = operand(0);
  if (expression.kind == Kind::logical_not) return Value::boolean(!left.truthy());
  if (left.truthy() == (expression.kind == Kind::logical_or)) return left;
  return operand(1);
}

Value Evaluator::evaluate_call(const Expression& expression, Scope& scope) {
  const Expression& callee = expression.operands[0];
  const bool is_method = expression.kind == Kind::call && callee.kind == Kind::attribute;
  Value subject = evaluate(is_method ? callee.operands[0] : callee, scope);
  const Builtin* builtin = is_method ? find_method(subject, callee.name()) : expression.builtin;
  if (is_method && builtin == nullptr) {
    if (is_mutator(subject, callee.name())) {
      refuse("'{}' would change a {}, which no chat template may do", callee.name(),
             subject.type_name());
    }
    const Value owner = std::exchange(subject, get_attribute(subject, callee.name(), budget_));
    if (subject.is<Undefined>()) refuse("{} has no method '{}'", owner.type_name(), callee.name());
  }
  const Arguments arguments = evaluate_arguments(expression, scope);
  return builtin == nullptr ? call(subject, arguments)
                            : invoke(*builtin, subject, arguments, budget_);
}

Arguments Evaluator::evaluate_arguments(const Expression& call, Scope& scope) {
  Arguments arguments;
  for (const Expression& argument : std::span(call.operands).subspan(1)) {
    Value value = evaluate(argument, scope);
    if (argument.kind == Kind::named) {
      arguments.named.emplace_back(argument.value, std::move(value));
    } else if (argument.kind == Kind::spread) {
      for (Value& element : collect(value, budget_))
        arguments.positional.push_back(std::move(element));
    } else if (argument.kind == Kind::spread_named) {
      if (!value.is<Dict>()) value.reject_as_not("a dict after **");
      for (const auto& [name, member] : value.get<Dict>()->entries()) {
        budget_.scan(name.as_text().size());
        budget_.allocate(2, sizeof(Value));
        arguments.named.emplace_back(name, member);
      }
    } else {
      arguments.positional.push_back(std::move(value));
    }
  }
  return arguments;
}

Value Evaluator::call(const Value& function, const Arguments& arguments) {
  if (!function.is<Object>()) function.reject_as_not("a function");
  return function.get<Object>()->call(arguments);
}

}  // namespace sfi::jinja
