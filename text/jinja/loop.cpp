#include "text/jinja/loop.h"

#include "common/error.h"

namespace sfi::jinja {

Loop::Loop(List elements, int64_t nesting, std::weak_ptr<const Hooks> hooks, Budget& budget)
    : Object(depth_around(elements.depth())),
      elements_(std::move(elements)),
      nesting_(nesting),
      hooks_(std::move(hooks)),
      budget_(budget),
      has_condition_(hooks_.lock()->condition) {}

std::shared_ptr<const Loop::Hooks> Loop::hooks() const {
  if (hooks_.expired()) refuse("'loop' is used after its loop has ended");
  return hooks_.lock();
}

int64_t Loop::count_up_to(int64_t wanted) {
  if (!has_condition_) return std::ssize(elements_);
  while (std::ssize(passed_) < wanted && num_tried_ < elements_.size()) {
    const size_t index = num_tried_++;
    if (hooks()->condition(elements_[index])) passed_.push_back(index);
  }
  return std::ssize(passed_);
}

Value Loop::element(int64_t index) {
  if (index < 0 || index >= count_up_to(index + 1)) return {};
  return elements_[has_condition_ ? passed_[index] : index];
}

std::optional<Value> Loop::advance() {
  if (count_up_to(index_ + 2) < index_ + 2) return std::nullopt;
  return element(++index_);
}

Value Loop::attribute(std::string_view name) {
  if (name == "index0") return Value::integer(index_);
  if (name == "index") return Value::integer(index_ + 1);
  if (name == "first") return Value::boolean(index_ == 0);
  if (name == "last") return Value::boolean(count_up_to(index_ + 2) == index_ + 1);
  if (name == "length") return Value::integer(count_up_to(INT64_MAX));
  if (name == "revindex") return Value::integer(count_up_to(INT64_MAX) - index_);
  if (name == "revindex0") return Value::integer(count_up_to(INT64_MAX) - index_ - 1);
  if (name == "previtem") return element(index_ - 1);
  if (name == "nextitem") return element(index_ + 1);
  if (name == "depth") return Value::integer(nesting_ + 1);
  if (name == "depth0") return Value::integer(nesting_);
  if (name != "cycle" && name != "changed") return {};
  const auto body = [self = shared_from_this(), cycles = name == "cycle"](const Arguments& given) {
    const std::vector<Value>& values = given.positional;
    if (!cycles) return Value::boolean(self->hooks()->changed(make_list(values, self->budget_)));
    if (values.empty()) refuse("'cycle' needs an argument");
    return values[self->index_ % values.size()];
  };
  return make_function(body, budget_, depth());
}

Value Loop::call(const Arguments& arguments) {
  if (!hooks()->recurse) refuse("only a loop marked 'recursive' can be called");
  if (arguments.positional.size() != 1) refuse("'loop' takes one argument");
  return hooks()->recurse(arguments);
}

}  // namespace sfi::jinja
