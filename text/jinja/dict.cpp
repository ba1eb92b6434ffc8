#include "text/jinja/dict.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

namespace sfi::jinja {
namespace {

enum class KeyKind : uint8_t { undefined, none, not_a_number, number, text };

// A long double holds any integer or float exactly, so that 1, 1.0 and True are one key.
using Key = std::tuple<KeyKind, std::string_view, long double>;

std::optional<Key> key_of(const Value& value) {
  if (const Text* text = value.get<Text>()) return Key{KeyKind::text, text->view(), 0};
  if (value.is_integer())
    return Key{KeyKind::number, {}, static_cast<long double>(value.as_integer())};
  if (const double* number = value.get<double>()) {
    return std::isnan(*number) ? Key{KeyKind::not_a_number, {}, 0}
                               : Key{KeyKind::number, {}, *number};
  }
  if (value.is<None>()) return Key{KeyKind::none, {}, 0};
  if (value.is<Undefined>()) return Key{KeyKind::undefined, {}, 0};
  return std::nullopt;
}

const Value* search(const Dict::Entries& entries, const std::vector<uint32_t>& by_key,
                    const Key& key) {
  const auto key_at = [&](uint32_t index) { return *key_of(entries[index].first); };
  const auto found = std::ranges::lower_bound(by_key, key, {}, key_at);
  return found != by_key.end() && key_at(*found) == key ? &entries[*found].second : nullptr;
}

}  // namespace

Dict::Dict(Entries entries) : entries_(std::move(entries)) {
  for (const auto& [key, value] : entries_) {
    if (!key_of(key)) key.reject_as_not("a string, a number or None as a key");
    depth_ = std::max(depth_, value.depth());
  }
  depth_ = depth_around(depth_);
  sort_keys();
  std::vector<bool> repeated;
  for (size_t i = by_key_.size(); i > 1; --i) {
    auto& earlier = entries_[by_key_[i - 2]];
    auto& later = entries_[by_key_[i - 1]];
    if (key_of(earlier.first) != key_of(later.first)) continue;
    earlier.second = std::move(later.second);
    repeated.resize(entries_.size());
    repeated[by_key_[i - 1]] = true;
  }
  if (repeated.empty()) return;
  Entries distinct;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!repeated[i]) distinct.push_back(std::move(entries_[i]));
  }
  entries_ = std::move(distinct);
  sort_keys();
}

void Dict::sort_keys() {
  by_key_.resize(entries_.size());
  std::iota(by_key_.begin(), by_key_.end(), 0);
  std::ranges::sort(by_key_, {}, [&](uint32_t index) {
    return std::pair(*key_of(entries_[index].first), index);
  });
}

const Value* Dict::find(const Value& key) const {
  const std::optional<Key> wanted = key_of(key);
  return wanted ? search(entries_, by_key_, *wanted) : nullptr;
}

const Value* Dict::find(std::string_view key) const {
  return search(entries_, by_key_, {KeyKind::text, key, 0});
}

Value make_dict(Dict::Entries entries, Budget& budget) {
  budget.allocate(entries.size() + 1, sizeof(Dict::Entries::value_type));
  const size_t num_comparisons = std::bit_width(entries.size());
  for (const auto& [key, value] : entries) {
    budget.step(num_comparisons);
    if (const Text* text = key.get<Text>()) budget.scan(text->size() * num_comparisons);
  }
  return Value(Dict(std::move(entries)));
}

}  // namespace sfi::jinja
