#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace sfi {

using MappedMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Whether all of it will be touched, so that the system should refuse what it could never give.
enum class Touched : uint8_t { in_part, wholly };

// Whole pages of zeros, taken from the system as they are first touched, and huge where it allows.
// Null on failure, with the reason in errno.
inline MappedMemory map_memory(int64_t bytes, Touched touched = Touched::in_part) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (touched == Touched::wholly ? 0 : MAP_NORESERVE);
  void* mapped = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  ::madvise(mapped, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(mapped),
          [bytes](std::byte* address) { ::munmap(address, bytes); }};
}

}  // namespace sfi
