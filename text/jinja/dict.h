#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace sfi::jinja {

// Immutable, in order of insertion. Keys are strings, numbers or None. A look-up is a binary
// search, so no choice of keys makes it slow.
class Dict {
 public:
  using Entries = std::vector<std::pair<Value, Value>>;

  // A repeated key keeps its first place and takes its last value.
  explicit Dict(Entries entries);

  const Entries& entries() const { return entries_; }
  int depth() const { return depth_; }

  // Null if absent.
  const Value* find(const Value& key) const;
  const Value* find(std::string_view key) const;

 private:
  void sort_keys();

  Entries entries_;
  std::vector<uint32_t> by_key_;  // indexes of `entries_`
  int depth_ = 0;
};

// Counts the work and memory of a new dict.
Value make_dict(Dict::Entries entries, Budget& budget);

}  // namespace sfi::jinja
