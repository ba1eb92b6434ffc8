// The sketch of a context, and the operations with which a fast step recalls dropped tokens from
// it.
#pragma once

#include <algorithm>

#include "kernels/selector_ops.h"

namespace sfi {

// One list's sketch of one page. Sizes and offsets count 16-bit words.
//
// Each channel has a mean, of each block of keys and of the page's values. Its spread is the page's
// mean distance from those means, and its range is the greatest distance. A key's sign bits say on
// which side of the mean each channel lies. A row has the key and the value in four bits a channel:
// code n stands for mean + range * step * (n - 7.5), with a step for the key and one for the value.
// Codes do not use the spread, since a channel that is seldom large would then coarsen all others.
struct SketchLayout {
  static constexpr int kHeadMultiple = 16;
  static constexpr int kHalfCodes = 8;
  static constexpr float kMostSteps = kHalfCodes - 0.5F;
  static constexpr float kLeastScale = 0x1p-60F;  // of a range or a step, so that it can divide

  int head_dim = 0;

  // The sign bits come first: [head_dim / 8][token] bytes, with the lowest channel in bit 0.
  constexpr int key_means() const { return head_dim * kPageTokens / 16; }
  constexpr int key_spreads() const { return key_means() + kBlocksPerPage * head_dim; }
  constexpr int scanned_size() const { return key_spreads() + head_dim; }
  constexpr int ranges(bool of_value) const { return scanned_size() + (of_value ? head_dim : 0); }
  constexpr int value_means() const { return ranges(true) + head_dim; }
  // A row is the key's codes, the value's codes and their two steps. Byte i of the codes has
  // channel i in its low half, and channel i + head_dim / 2 in its high half.
  constexpr int row(int token) const {
    return value_means() + head_dim + token * (head_dim / 2 + 2);
  }
  constexpr int codes(int token, bool of_value) const {
    return row(token) + (of_value ? head_dim / 4 : 0);
  }
  constexpr int step(int token, bool of_value) const {
    return row(token) + head_dim / 2 + int{of_value};
  }
  constexpr int means(int token, bool of_value) const {
    return of_value ? value_means() : key_means() + token / kBlockTokens * head_dim;
  }
  constexpr int size() const { return row(kPageTokens); }

  // `steps` is the distance from the mean in steps. NaN gives code 0.
  static constexpr int code_of(float steps) {
    const float low = steps > -kHalfCodes ? steps : -kHalfCodes;
    const float held = low < kHalfCodes - 1 ? low : kHalfCodes - 1;
    const int whole = static_cast<int>(held);
    return whole - int{static_cast<float>(whole) > held} + kHalfCodes;
  }
  static constexpr float steps_of(int code) { return static_cast<float>(code) - kMostSteps; }
};

// A sequence's sketches fill pages of the pool, end to end in order of page and list.
struct SketchPlaces {
  SketchLayout layout;
  int32_t num_lists = 0;
  int32_t per_pool_page = 1;

  static constexpr SketchPlaces of(const HeadShape& heads, int64_t num_lists) {
    const SketchLayout layout{heads.head_dim};
    const int64_t page_size = num_lists * 2 * kPageTokens * heads.kv_row_size();
    return {layout, static_cast<int32_t>(num_lists),
            static_cast<int32_t>(std::max<int64_t>(page_size / layout.size(), 1))};
  }
  constexpr int64_t num_pool_pages(int64_t num_pages) const {
    return (num_pages * num_lists + per_pool_page - 1) / per_pool_page;
  }
  // Of those, the ones that no later page's sketch shares.
  constexpr int64_t num_full_pool_pages(int64_t num_pages) const {
    return num_pages * num_lists / per_pool_page;
  }
  constexpr int64_t offset(const int64_t* pool_pages, int32_t page, int32_t list) const {
    const uint32_t index = page * num_lists + list;
    const auto each = static_cast<uint32_t>(per_pool_page);
    return pool_pages[index / each] + int64_t{index % each} * layout.size();
  }
};

// Makes a sketch for each move, from a list's first key in a full page to the sketch's start. Every
// device gives the same bits: it adds tokens in order, and no product is rounded before a sum.
struct SketchArgs {
  HeadShape heads;
  KvRows from;
  int64_t token_stride = 0;
  DeviceSpan<Bf16> to;
  DeviceSpan<const KvMove> moves;
};

// One sequence of a fast step.
struct RecallRow {
  DeviceSpan<const int64_t> pool_pages;  // the offsets of those that hold its sketch
  DeviceSpan<const int32_t> positions;   // of its support: see PlaceSupportArgs
  int32_t num_support = 0;
  int32_t num_pages = 0;  // of the context, that the sketch has
  int32_t count = 0;      // to recall. Each list has at least so many tokens outside its support.
  int32_t pages_before = 0;  // the sum of the earlier rows' `num_pages`
};

// One layer of a fast step.
struct RecallLayer {
  HeadShape heads;
  SketchPlaces places;
  int32_t first_list = 0;
  DeviceSpan<const Bf16> pool;
  DeviceSpan<const RecallRow> rows;
  int32_t total_pages = 0;             // of all rows, or more
  int32_t most_count = 0;              // of any row, in whole pages
  DeviceSpan<RankedCandidate> chosen;  // [rows][KV heads][most_count], in order of position

  // A "task" is one KV head of one row.
  constexpr int64_t num_tasks() const { return rows.size() * heads.num_kv_heads; }
  constexpr const RecallRow& row_of(int64_t task) const {
    return rows.address()[task / heads.num_kv_heads];
  }
  constexpr int32_t list_of(int64_t task) const {
    return first_list + static_cast<int32_t>(task % heads.num_kv_heads);
  }
  constexpr const Bf16* sketch(int64_t task, int32_t page) const {
    return pool.address() + places.offset(row_of(task).pool_pages.address(), page, list_of(task));
  }
  constexpr const int32_t* support(int64_t task) const {
    const DeviceSpan<const int32_t> positions = row_of(task).positions;
    return positions.address() + positions.size() / places.num_lists * list_of(task);
  }
  constexpr RankedCandidate* chosen_of(int64_t task) const {
    return chosen.address() + task * most_count;
  }
};

// Writes `chosen`: the tokens outside the support that some query head is guessed to weigh most. A
// guess is the logit of the key's mean plus or minus the spreads, less the head's log-sum-exp over
// the support. So that tables of bytes can add up the second part, each run of kRunPages pages uses
// its first page's spreads, and the query times those is rounded to whole multiples of a
// kMostWeight-th of its largest element.
struct ChooseRecalledArgs {
  static constexpr float kMostWeight = 15;
  static constexpr int32_t kRunPages = 8;

  RecallLayer layer;
  DeviceSpan<const float> queries;   // [rows][heads][head_dim]
  DeviceSpan<const float> partials;  // [rows][partial_size], over the support
  float scale = 1;

  constexpr const Bf16* spreads_of(int64_t task, int32_t page) const {
    return layer.sketch(task, page / kRunPages * kRunPages) + layer.places.layout.key_spreads();
  }
  // These two are of the task's first query head. The others follow.
  constexpr const float* queries_of(int64_t task) const {
    return queries.address() + task * layer.heads.group_size() * layer.heads.head_dim;
  }
  constexpr const float* lse_of(int64_t task) const {
    const HeadShape& heads = layer.heads;
    return partials.address() + task / heads.num_kv_heads * partial_size(heads) +
           heads.query_size() + task % heads.num_kv_heads * heads.group_size();
  }
};

// Attends to the chosen tokens' four-bit rows, and merges that into `partials`.
struct AttendRecalledArgs {
  RecallLayer layer;
  DeviceSpan<const float> queries;
  DeviceSpan<float> partials;
  float scale = 1;

  // Scores that are not finite can leave entries of `chosen` at zero. Those become the first token.
  constexpr int32_t position(int64_t task, int32_t index) const {
    const RankedCandidate chosen = layer.chosen_of(task)[index];
    return chosen == 0 ? 0 : position_of(chosen);
  }
};

}  // namespace sfi
