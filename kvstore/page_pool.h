#pragma once

#include "kernels/device_array.h"
#include "kvstore/page_layout.h"
#include "kvstore/slots.h"

namespace sfi {

// Room for pages in device memory. A page is known by where it starts in `layer(0)`; the same
// offset finds its part of any other layer.
class PagePool {
 public:
  PagePool(Device& device, const PageLayout& layout, int64_t capacity)
      : layout_(layout), capacity_(capacity), memory_(device) {
    memory_.resize(capacity * layout.page_size());
  }

  const PageLayout& layout() const { return layout_; }
  int64_t capacity() const { return capacity_; }
  int64_t num_pages() const { return slots_.num_used(); }
  bool has_room() const { return num_pages() < capacity_; }

  // The new page's contents are undefined.
  int64_t take() {
    expect(has_room(), "room for a new page");
    return slots_.take() * layout_.page_size();
  }
  void give_back(int64_t offset) { slots_.give_back(offset / layout_.page_size()); }

  KvRows layer(int64_t index) const {
    return KvRows::paged(memory_.span().subspan(index * layout_.layer_size()), layout_.row_size);
  }
  // For a state, which is not laid out as KV is.
  DeviceSpan<float> floats() const { return memory_.span().as<float>(); }
  static int64_t in_floats(int64_t offset) { return offset / 2; }
  DeviceSpan<float> page(int64_t offset) const {
    return floats().subspan(in_floats(offset), in_floats(layout_.page_size()));
  }
  DeviceBytes block(int64_t offset, int64_t index) const {
    return layer(index).data.subspan(offset, layout_.layer_size()).as<std::byte>();
  }

 private:
  PageLayout layout_;
  int64_t capacity_;
  DeviceArray<Bf16> memory_;
  Slots slots_;
};

}  // namespace sfi
