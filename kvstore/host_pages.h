#pragma once

#include <deque>

#include "kernels/device.h"
#include "kvstore/aligned_memory.h"
#include "kvstore/page_layout.h"
#include "kvstore/slots.h"

namespace sfi {

// Zeroed memory that both the device and the disk copy straight to and from.
class PinnedMemory {
 public:
  // A copy cannot span two pinned ranges, so a gap keeps the next one from lying right behind.
  PinnedMemory(Device& device, int64_t size)
      : memory_(size + kDiskAlignment), pin_(device.pin(bytes())) {}

  std::span<std::byte> bytes() const {
    return memory_.bytes().first(memory_.bytes().size() - kDiskAlignment);
  }

 private:
  AlignedMemory memory_;
  Pin pin_;
};

// One page in host memory.
struct HostBlocks {
  std::span<std::byte> first;
  int64_t layer_stride = 0;

  std::span<std::byte> operator[](int64_t layer) const {
    return {first.data() + layer * layer_stride, first.size()};
  }
};

// Room for pages in pinned memory, which is taken a segment at a time.
class HostPages {
 public:
  HostPages(Device& device, const PageLayout& layout, int64_t capacity)
      : device_(device), layout_(layout), capacity_(capacity) {}

  int64_t capacity() const { return capacity_; }
  int64_t num_pages() const { return slots_.num_used(); }

  // Takes all the memory now. Throws InputError if the system refuses.
  void allocate_all();
  // Takes more memory if need be. If the system refuses, the capacity shrinks.
  bool find_room();
  // There is room.
  int64_t take() { return slots_.take(); }
  void give_back(int64_t slot) { slots_.give_back(slot); }

  HostBlocks blocks(int64_t slot) const;

 private:
  void add_segment();

  Device& device_;
  PageLayout layout_;
  int64_t capacity_;
  int64_t num_allocated_ = 0;
  std::deque<PinnedMemory> segments_;
  Slots slots_;
};

}  // namespace sfi
