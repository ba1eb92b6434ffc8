#include "kvstore/state_layout.h"

#include <bit>

#include "common/error.h"
#include "kvstore/page_name.h"

namespace sfi {

StateLayout::StateLayout(const ModelConfig& config) {
  const PageLayout page(config);
  if (const int num_layers = config.num_layers(Mixer::window); num_layers > 0) {
    num_slots = ceil_div(config.window - 1, kPageTokens) + 1;
    slot_pages = ceil_div(num_layers, page.num_layers);
  }
  if (const int num_layers = config.num_layers(Mixer::delta); num_layers > 0) {
    const int64_t piece_bytes = config.delta.state_size() * size_of(DType::f32);
    pieces_per_page = page.page_bytes() / piece_bytes;
    if (pieces_per_page == 0) {
      refuse(
          "a DeltaNet head's state takes {}, and must fit in a page of KV, which has {}: lower "
          "--tensor-parallel, or use --kv-dtype bf16",
          format_bytes(piece_bytes), format_bytes(page.page_bytes()));
    }
    delta_pages = ceil_div(int64_t{num_layers} * config.delta.num_value_heads(), pieces_per_page);
  }
  if (saved_pages(kMaxPositions) > kMostStateParts) {
    refuse("the state of the model's windowed or DeltaNet layers takes more than {} pages",
           kMostStateParts);
  }
}

// Saved states then take at most half as much as the pages between them, unless that would leave a
// long stretch to compute again.
int64_t StateLayout::interval() const {
  const uint64_t num_pages = std::bit_ceil<uint64_t>(2 * saved_pages(kMaxPositions));
  return kPageTokens * std::clamp<int64_t>(static_cast<int64_t>(num_pages), 4, 64);
}

}  // namespace sfi
