#include <algorithm>

#include "common/error.h"
#include "common/utf8.h"
#include "text/jinja/access.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/loop.h"
#include "text/jinja/print.h"

namespace sfi::jinja {
namespace {

using Kind = Statement::Kind;

// Removes the argument of that name. Empty if there is none.
std::optional<Value> take_named(Dict::Entries& named, std::string_view name, Budget& budget) {
  budget.step(1 + named.size());
  const auto found = std::ranges::find(
      named, name, [](const auto& entry) { return entry.first.as_text().view(); });
  if (found == named.end()) return std::nullopt;
  Value value = std::move(found->second);
  named.erase(found);
  return value;
}

}  // namespace

QuotedText Evaluator::render(const Block& program) {
  TextBuilder out(budget_);
  run(program, *std::make_shared<Scope>(nullptr), out);
  return out.take();
}

Evaluator::Flow Evaluator::run(const Block& block, Scope& scope, TextBuilder& out) {
  for (const Statement& statement : block) {
    const Flow flow = run(statement, scope, out);
    if (flow != Flow::onward) return flow;
  }
  return Flow::onward;
}

Evaluator::Flow Evaluator::run(const Statement& statement, Scope& scope, TextBuilder& out) {
  const Budget::Level level(budget_);
  line_ = statement.line;
  const std::vector<Expression>& expressions = statement.expressions;
  switch (statement.kind) {
    case Kind::print:
      out.append(to_text(evaluate(expressions[0], scope), budget_));
      break;
    case Kind::branch:
      return run_branch(statement, scope, out);
    case Kind::loop:
      return run_loop(statement, evaluate(expressions[1], scope), 0, scope, out);
    case Kind::loop_break:
      return Flow::loop_break;
    case Kind::loop_continue:
      return Flow::loop_continue;
    case Kind::set:
      assign(expressions[0], evaluate(expressions[1], scope), scope);
      break;
    case Kind::set_block:
    case Kind::filter_block:
      return run_captured(statement, scope, out);
    case Kind::with:
      return run_with(statement, scope, out);
    case Kind::macro:
      assign(expressions[0], make_macro(statement, scope), scope);
      break;
    case Kind::call_block:
      run_call_block(statement, scope, out);
      break;
  }
  return Flow::onward;
}

Evaluator::Flow Evaluator::run_branch(const Statement& statement, Scope& scope, TextBuilder& out) {
  for (size_t i = 0; i < statement.blocks.size(); ++i) {
    if (i == statement.expressions.size() || evaluate(statement.expressions[i], scope).truthy()) {
      return run(statement.blocks[i], scope, out);
    }
  }
  return Flow::onward;
}

Evaluator::Flow Evaluator::run_loop(const Statement& statement, const Value& sequence,
                                    int64_t nesting, Scope& scope, TextBuilder& out) {
  const auto scope_for = [&](const Value& element) {
    std::shared_ptr<Scope> inner = scope.child();
    assign(statement.expressions[0], element, *inner);
    return inner;
  };
  const auto hooks = std::make_shared<Loop::Hooks>();
  hooks->changed = [this, last = Value()](const Value& values) mutable {
    return compare(Operator::not_equal, std::exchange(last, values), values, budget_);
  };
  if (statement.expressions.size() > 2) {
    hooks->condition = [&](const Value& element) {
      return evaluate(statement.expressions[2], *scope_for(element)).truthy();
    };
  }
  if (statement.recursive) {
    hooks->recurse = [&](const Arguments& arguments) {
      TextBuilder nested(budget_);
      run_loop(statement, arguments.positional[0], nesting + 1, scope, nested);
      return Value(nested.finish());
    };
  }
  const auto loop = std::make_shared<Loop>(elements_of(sequence, budget_), nesting, hooks, budget_);
  bool finished_a_turn = false;  // Jinja runs `else` unless the body has reached its end once
  while (const std::optional<Value> element = loop->advance()) {
    const std::shared_ptr<Scope> inner = scope_for(*element);
    inner->set("loop", Value(loop), budget_);
    const Flow flow = run(statement.blocks[0], *inner, out);
    if (flow == Flow::loop_break) break;
    finished_a_turn |= flow == Flow::onward;
  }
  return finished_a_turn ? Flow::onward : run(statement.blocks[1], *scope.child(), out);
}

Evaluator::Flow Evaluator::run_captured(const Statement& statement, Scope& scope,
                                        TextBuilder& out) {
  const std::shared_ptr<Scope> inner = scope.child();
  TextBuilder body(budget_);
  const Flow flow = run(statement.blocks[0], *inner, body);
  if (flow != Flow::onward) return flow;
  inner->set(kBodyVariable, Value(body.finish()), budget_);
  Value result = evaluate(statement.expressions.back(), *inner);
  if (statement.kind == Kind::set_block) {
    assign(statement.expressions[0], std::move(result), scope);
  } else {
    out.append(result.as_text());
  }
  return flow;
}

Evaluator::Flow Evaluator::run_with(const Statement& statement, Scope& scope, TextBuilder& out) {
  const std::shared_ptr<Scope> inner = scope.child();
  for (size_t i = 0; i < statement.expressions.size(); i += 2) {
    assign(statement.expressions[i], evaluate(statement.expressions[i + 1], scope), *inner);
  }
  return run(statement.blocks[0], *inner, out);
}

void Evaluator::run_call_block(const Statement& statement, Scope& scope, TextBuilder& out) {
  const Value function = evaluate(statement.expressions[0].operands[0], scope);
  Arguments arguments = evaluate_arguments(statement.expressions[0], scope);
  arguments.named.emplace_back(Value::text("caller"), make_macro(statement, scope));
  out.append(to_text(call(function, arguments), budget_));
}

void Evaluator::assign(const Expression& target, Value value, Scope& scope) {
  if (target.kind == Expression::Kind::variable) {
    scope.set(target.name(), std::move(value), budget_);
  } else if (target.kind == Expression::Kind::attribute) {
    const Value owner = evaluate(target.operands[0], scope);
    auto* space = object_as<Namespace>(owner);
    if (space == nullptr) owner.reject_as_not("a namespace");
    space->set(target.value.as_text(), std::move(value), budget_);
  } else {
    const List parts = elements_of(value, budget_);
    if (parts.size() != target.operands.size()) {
      refuse("expected {} values to unpack, not {}", target.operands.size(), parts.size());
    }
    budget_.step();
    for (size_t i = 0; i < parts.size(); ++i) assign(target.operands[i], parts[i], scope);
  }
}

Value Evaluator::make_macro(const Statement& definition, Scope& scope) {
  const auto body = [this, &definition, home = scope.weak_from_this()](const Arguments& arguments) {
    if (home.expired()) refuse("a macro is called after the block that defines it has ended");
    const std::shared_ptr<Scope> inner = home.lock()->child();
    bind_parameters(definition, arguments, *inner);
    TextBuilder out(budget_);
    run(definition.blocks[0], *inner, out);
    return Value(out.finish());
  };
  return make_function(body, budget_);
}

void Evaluator::bind_parameters(const Statement& definition, const Arguments& arguments,
                                Scope& scope) {
  const std::span<const Expression> parameters = std::span(definition.expressions).subspan(1);
  const std::vector<Value>& positional = arguments.positional;
  Dict::Entries named = arguments.named;
  std::vector<const Expression*> defaulted;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string_view name = parameters[i].name();
    const std::optional<Value> given =
        i < positional.size() ? positional[i] : take_named(named, name, budget_);
    scope.set(name, given.value_or(Value(Undefined{name})), budget_);
    if (!given && !parameters[i].operands.empty()) defaulted.push_back(&parameters[i]);
  }
  if (definition.reads_caller) {
    const std::optional<Value> caller = take_named(named, "caller", budget_);
    scope.set("caller", caller.value_or(Value(Undefined{"caller"})), budget_);
  }
  if (definition.reads_kwargs) {
    scope.set("kwargs", make_dict(std::move(named), budget_), budget_);
  } else if (!named.empty()) {
    refuse("a macro got an unexpected argument '{}'", excerpt(named[0].first.as_text().view()));
  }
  const auto extra = positional.begin() + std::min(std::ssize(parameters), std::ssize(positional));
  if (definition.reads_varargs) {
    scope.set("varargs", make_list({extra, positional.end()}, budget_, List::Type::tuple), budget_);
  } else if (extra != positional.end()) {
    refuse("a macro takes at most {} arguments", parameters.size());
  }
  for (const Expression* parameter : defaulted) {
    scope.set(parameter->name(), evaluate(*parameter, scope), budget_);
  }
}

}  // namespace sfi::jinja
