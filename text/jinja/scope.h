#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace sfi::jinja {

// The variables of a template, a macro call or one turn of a loop. Only the evaluator's stack owns
// a scope, so its parent outlives it. Macros point to theirs weakly, which rules out cycles.
class Scope : public std::enable_shared_from_this<Scope> {
 public:
  explicit Scope(const Scope* parent) : parent_(parent) {}

  std::shared_ptr<Scope> child() const { return std::make_shared<Scope>(this); }

  // Looks in the parents too. Null if absent.
  const Value* find(std::string_view name, Budget& budget) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      budget.step(scope->variables_.size() / kNamesPerStep);
      for (const auto& [key, value] : scope->variables_) {
        if (key == name) return &value;
      }
    }
    return nullptr;
  }

  // `name` must outlive the scope.
  void set(std::string_view name, Value value, Budget& budget) {
    budget.step(1 + variables_.size() / kNamesPerStep);
    for (auto& [key, old] : variables_) {
      if (key != name) continue;
      old = std::move(value);
      return;
    }
    variables_.emplace_back(name, std::move(value));
  }

 private:
  static constexpr size_t kNamesPerStep = 16;

  const Scope* parent_;
  std::vector<std::pair<std::string_view, Value>> variables_;
};

}  // namespace sfi::jinja
