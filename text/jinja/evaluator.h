// One rendering of a template.
#pragma once

#include <memory>
#include <vector>

#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace sfi::jinja {

class Evaluator {
 public:
  Evaluator(const Dict& variables, const Limits& limits) : variables_(variables), budget_(limits) {}
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;
  ~Evaluator();

  QuotedText render(const Block& program);

  // The line that was reached last.
  int line() const { return line_; }

 private:
  enum class Flow : uint8_t { onward, loop_break, loop_continue };

  // In statements.cpp.
  Flow run(const Block& block, Scope& scope, TextBuilder& out);
  Flow run(const Statement& statement, Scope& scope, TextBuilder& out);
  Flow run_branch(const Statement& statement, Scope& scope, TextBuilder& out);
  Flow run_loop(const Statement& statement, const Value& sequence, int64_t nesting, Scope& scope,
                TextBuilder& out);
  Flow run_captured(const Statement& statement, Scope& scope, TextBuilder& out);
  Flow run_with(const Statement& statement, Scope& scope, TextBuilder& out);
  void run_call_block(const Statement& statement, Scope& scope, TextBuilder& out);
  void assign(const Expression& target, Value value, Scope& scope);
  Value make_macro(const Statement& definition, Scope& scope);
  void bind_parameters(const Statement& definition, const Arguments& arguments, Scope& scope);

  // In expressions.cpp.
  Value evaluate(const Expression& expression, Scope& scope);
  Value variable(std::string_view name, Scope& scope);
  Value make_namespace(const Arguments& arguments);
  Value evaluate_container(const Expression& expression, Scope& scope);
  Value evaluate_access(const Expression& expression, Scope& scope);
  Value evaluate_arithmetic(const Expression& expression, Scope& scope);
  Value evaluate_comparison(const Expression& expression, Scope& scope);
  Value evaluate_logic(const Expression& expression, Scope& scope);
  Value evaluate_call(const Expression& expression, Scope& scope);
  Arguments evaluate_arguments(const Expression& call, Scope& scope);
  Value call(const Value& function, const Arguments& arguments);

  const Dict& variables_;
  Budget budget_;
  std::vector<std::shared_ptr<Namespace>> namespaces_;
  int line_ = 1;
};

}  // namespace sfi::jinja
