#include "text/jinja/object.h"

#include "common/error.h"
#include "text/jinja/print.h"

namespace sfi::jinja {
namespace {

constexpr size_t kOverheadBytes = 160;

class Function final : public Object {
 public:
  Function(FunctionBody body, int depth) : Object(depth), body_(std::move(body)) {}

  std::string_view type_name() const override { return "function"; }
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  FunctionBody body_;
};

}  // namespace

Value Object::call(const Arguments& /*arguments*/) { refuse("{} cannot be called", type_name()); }

void Object::print(TextBuilder& out) const { out.append(fmt::format("<{}>", type_name())); }

Value make_function(FunctionBody body, Budget& budget, int held_depth) {
  budget.allocate(kOverheadBytes);
  return Value(std::make_shared<Function>(std::move(body), depth_around(held_depth)));
}

Value Namespace::attribute(std::string_view name) {
  const auto found = places_.find(name);
  return found == places_.end() ? Value() : members_[found->second].second;
}

void Namespace::print(TextBuilder& out) const {
  out.append("<Namespace ");
  out.append(to_repr(make_dict(members_, out.budget()), out.budget()));
  out.append(">");
}

void Namespace::set(const Text& name, Value value, Budget& budget) {
  budget.scan(name.size());
  const auto [place, is_new] = places_.try_emplace(name.view(), members_.size());
  if (is_new) members_.emplace_back(name, Value());
  members_[place->second].second = std::move(value);
  if (is_new) budget.allocate(kOverheadBytes);
}

void Namespace::clear() {
  places_.clear();
  members_.clear();
}

}  // namespace sfi::jinja
