#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace sfi {

using OrderedJson = nlohmann::ordered_json;

// A JSON Schema that a grammar enforces in full. xgrammar skips some keywords silently, so they are
// refused here, or rewritten where a narrower schema says the same.
class EnforcedSchema {
 public:
  using Pointer = OrderedJson::json_pointer;

  // Throws InputError, naming the keyword and its place.
  explicit EnforcedSchema(OrderedJson root);

  // The place that `place` stands for, after any references.
  Pointer resolve(Pointer place) const;
  const OrderedJson& at(const Pointer& place) const { return root_.at(place); }
  // The grammar of the values of the schema at `place`, as JSON on one line.
  std::string ebnf(const Pointer& place = Pointer()) const;

 private:
  Pointer target_of(const Pointer& place) const;
  std::vector<Pointer> check(const Pointer& place);
  void check_siblings(const Pointer& place, const char* alone) const;
  void settle_tagged_union(const Pointer& place);

  OrderedJson root_;
  std::vector<Pointer> references_;  // the schemas that have a `$ref`
};

}  // namespace sfi
