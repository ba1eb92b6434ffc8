// Serialises the messages between ranks. Numbers are copied as they lie in memory, which is safe
// because every rank runs the same build.
#pragma once

#include <boost/mp11/algorithm.hpp>
#include <boost/pfr/core.hpp>
#include <ranges>
#include <string>
#include <variant>
#include <vector>

#include "common/bug.h"

namespace sfi::wire {

template <typename T>
void write(const T& value, std::string& bytes) {
  static_assert(!std::is_pointer_v<T> && !std::ranges::view<T>, "an address cannot be sent");
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    write(value.size(), bytes);
    bytes += value;
  } else if constexpr (std::ranges::range<T>) {
    write(value.size(), bytes);
    for (const auto& element : value) write(element, bytes);
  } else if constexpr (requires { value.valueless_by_exception(); }) {
    write(value.index(), bytes);
    std::visit([&](const auto& content) { write(content, bytes); }, value);
  } else {
    boost::pfr::for_each_field(value, [&](const auto& field) { write(field, bytes); });
  }
}

template <typename T>
void read(T& value, std::string_view& bytes) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    expect(bytes.size() >= sizeof value, "a whole control message");
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&value), sizeof value));
  } else if constexpr (std::ranges::range<T>) {
    size_t size = 0;
    read(size, bytes);
    expect(size <= bytes.size(), "a whole control message");
    value.resize(size);
    if constexpr (std::is_same_v<T, std::string>) {
      bytes.remove_prefix(bytes.copy(value.data(), size));
    } else {
      for (auto& element : value) read(element, bytes);
    }
  } else if constexpr (requires { value.valueless_by_exception(); }) {
    size_t index = 0;
    read(index, bytes);
    boost::mp11::mp_with_index<std::variant_size_v<T>>(
        index, [&](auto each) { read(value.template emplace<each>(), bytes); });
  } else {
    boost::pfr::for_each_field(value, [&](auto& field) { read(field, bytes); });
  }
}

// T is trivially copyable, or a string, vector, variant or plain struct of such types.
template <typename T>
std::string encode(const T& message) {
  std::string bytes;
  write(message, bytes);
  return bytes;
}

template <typename T>
T decode(std::string_view bytes) {
  T message{};
  read(message, bytes);
  return message;
}

// Every rank calls it, and gets every rank's value. `control` is a ControlChannel.
template <typename T>
std::vector<T> all_gather(auto& control, const T& own) {
  std::vector<T> all;
  for (const std::string& bytes : control.all_gather(encode(own))) all.push_back(decode<T>(bytes));
  return all;
}

}  // namespace sfi::wire
