#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention_ops.h"

namespace sfi {

// What direct I/O asks of addresses, offsets and sizes.
inline constexpr int64_t kDiskAlignment = 4 * kKiB;

// A page is [layer][KV head][keys, values][token][row], over the layers of full attention. A model
// that has none still gets one, of zeros, since pages name its saved states. Sizes count 16-bit
// words.
struct PageLayout {
  int64_t num_layers = 0;
  int64_t num_kv_heads = 0;
  int64_t row_size = 0;

  explicit PageLayout(const ModelConfig& config)
      : num_layers(std::max(config.num_layers(Mixer::full), 1)),
        num_kv_heads(config.heads.num_kv_heads),
        row_size(config.heads.kv_row_size()) {}

  // A list is one layer and KV head.
  int64_t num_lists() const { return num_layers * num_kv_heads; }
  int64_t list_size() const { return KvRows::paged({}, row_size).head_stride; }
  int64_t layer_size() const { return num_kv_heads * list_size(); }
  int64_t page_size() const { return num_layers * layer_size(); }
  int64_t layer_bytes() const { return layer_size() * int64_t{sizeof(Bf16)}; }
  int64_t page_bytes() const { return num_layers * layer_bytes(); }
  int64_t token_bytes() const { return page_bytes() / kPageTokens; }
  // Of a key, from the start of its page.
  int64_t row_offset(int64_t list, int64_t token) const {
    return list * list_size() + token * row_size;
  }

  // A block is one layer of one page, padded, as the colder tiers keep and stream it.
  int64_t block_bytes() const { return round_up(layer_bytes(), kDiskAlignment); }
  int64_t block_size() const { return block_bytes() / int64_t{sizeof(Bf16)}; }
  // Those tiers group this many pages in a segment, [layer][page], so that a layer is a long run.
  int64_t segment_pages() const { return std::clamp<int64_t>(4 * kMiB / block_bytes(), 1, 64); }
};

}  // namespace sfi
