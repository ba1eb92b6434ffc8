// Handles to device memory. Only back ends and transports may dereference them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>

#include "common/bug.h"

namespace sfi {

// A non-owning range of device memory.
template <typename T>
class DeviceSpan {
 public:
  DeviceSpan() = default;
  DeviceSpan(T* address, int64_t size) : address_(address), size_(size) {}
  template <typename U>
    requires std::is_same_v<const U, T>
  DeviceSpan(DeviceSpan<U> other)  // NOLINT(google-explicit-constructor): as std::span does
      : address_(other.address()), size_(other.size()) {}

  constexpr T* address() const { return address_; }
  constexpr int64_t size() const { return size_; }
  int64_t size_bytes() const { return size_ * static_cast<int64_t>(sizeof(T)); }
  constexpr bool empty() const { return size_ == 0; }

  DeviceSpan subspan(int64_t offset, int64_t count) const {
    expect(offset >= 0 && count >= 0 && offset + count <= size_, "a range inside its buffer");
    return {address_ + offset, count};
  }
  DeviceSpan subspan(int64_t offset) const { return subspan(offset, size_ - offset); }
  DeviceSpan first(int64_t count) const { return subspan(0, count); }

  // The same bytes as elements of another type.
  template <typename U>
  DeviceSpan<U> as() const {
    return {reinterpret_cast<U*>(address_), size_bytes() / static_cast<int64_t>(sizeof(U))};
  }

 private:
  T* address_ = nullptr;
  int64_t size_ = 0;
};

using DeviceBytes = DeviceSpan<std::byte>;
using ConstDeviceBytes = DeviceSpan<const std::byte>;

// Owns an allocation. Freeing it waits for queued work that may use it.
using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Keeps host memory pinned. Dropping it waits for queued work that may use that memory.
using Pin = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

}  // namespace sfi
