#pragma once

#include <span>

#include "common/error.h"
#include "common/files.h"
#include "common/mapped_memory.h"
#include "common/sizes.h"

namespace sfi {

// Zeroed host memory that a DirectFile can use. In huge pages, a request to the disk has few
// pieces.
class AlignedMemory {
 public:
  // Throws InputError if there is no room.
  explicit AlignedMemory(int64_t bytes) : memory_(map_memory(bytes)), size_(bytes) {
    if (!memory_)
      refuse("cannot allocate {}: {}. Lower --kv-host", format_bytes(bytes), system_reason());
  }

  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

 private:
  MappedMemory memory_;
  size_t size_;
};

}  // namespace sfi
