// The variable `loop`.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "text/jinja/object.h"

namespace sfi::jinja {

class Loop final : public Object, public std::enable_shared_from_this<Loop> {
 public:
  // What a loop needs from the statement that runs it. Each is empty if the statement has none.
  struct Hooks {
    std::function<bool(const Value&)> condition;
    FunctionBody recurse;
    std::function<bool(const Value&)> changed;
  };

  // `hooks` need last only while the loop runs: a template may keep `loop` for longer.
  Loop(List elements, int64_t nesting, std::weak_ptr<const Hooks> hooks, Budget& budget);

  // Moves on to the next element, if there is one.
  std::optional<Value> advance();

  std::string_view type_name() const override { return "LoopContext"; }
  Value attribute(std::string_view name) override;
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override;

 private:
  std::shared_ptr<const Hooks> hooks() const;
  // How many elements pass the condition, which is asked about no more than it takes to find
  // `wanted`: the body may change its answer.
  int64_t count_up_to(int64_t wanted);
  Value element(int64_t index);

  List elements_;
  int64_t nesting_;
  std::weak_ptr<const Hooks> hooks_;
  Budget& budget_;
  bool has_condition_;
  std::vector<size_t> passed_;  // indexes of `elements_`
  size_t num_tried_ = 0;
  int64_t index_ = -1;
};

}  // namespace sfi::jinja
