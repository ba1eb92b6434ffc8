#pragma once

#include <map>
#include <vector>

#include "kernels/device_array.h"
#include "kvstore/page_layout.h"
#include "worker/decoding/decoder.h"
#include "worker/plugin.h"
#include "worker/sketch_pages.h"
#include "worker/working_set.h"

namespace sfi {

// What a rank knows of a sequence.
struct Sequence {
  explicit Sequence(const Admission& admitted)
      : admission(admitted), histogram(admitted.settings.support_bins) {}

  Admission admission;
  PageTable table;
  // Where each page of `table` lies during a slow step: an offset in the pool, or a value from
  // offset_of_streamed. The entries for other ranks' pages are meaningless.
  std::vector<int64_t> page_offsets;
  std::vector<std::shared_ptr<SketchPage>> sketch_pages;
  int32_t num_sketched = 0;  // leading pages that the decoding rank has a sketch of
  std::vector<int64_t> summary_page_offsets;
  int32_t num_summarized = 0;  // leading pages of this rank, whose mean rows are there

  // These two are on every member of the decoding rank's group.
  std::optional<Decoder> decoder;
  std::unique_ptr<Observer> observer;

  // The rest is used on the decoding rank alone.
  WorkingSet working_set;
  std::optional<SupportTables> support;
  bool has_selected = false;  // whether its selection has been written for all layers
  SupportHistogram histogram;
  std::vector<int64_t> working_page_offsets, sketch_page_offsets;
  // The pages of its state: DeltaNet's, the copy of those that drafts change, and the windows'.
  std::vector<int64_t> delta_page_offsets, draft_page_offsets, window_page_offsets;

  const SfiOptions& options() const { return admission.settings.options; }
  int decoding_rank() const { return admission.decoding_rank; }
  bool is_decoded_here() const { return support.has_value(); }

  // Lists the working set's pages for attention. Keys are stored with RoPE applied, so slot numbers
  // can stand in for positions.
  void add_working_pages(int32_t num_slots, std::vector<AttentionPage>& pages) const {
    for (int32_t first = 0; first < num_slots; first += kPageTokens)
      pages.push_back({working_page_offsets.at(first / kPageTokens), first,
                       std::min(kPageTokens, num_slots - first)});
  }

  // The pool offset of a key, in a page of the context or in the working set.
  int64_t page_row(const PageLayout& layout, size_t page_index, int64_t list,
                   int32_t position) const {
    const int32_t token = position - table.pages()[page_index].first_position;
    return page_offsets[page_index] + layout.row_offset(list, token);
  }
  int64_t working_row(const PageLayout& layout, int64_t list, int32_t slot) const {
    return working_page_offsets[slot / kPageTokens] + layout.row_offset(list, slot % kPageTokens);
  }
};

using Sequences = std::map<SequenceId, Sequence>;

}  // namespace sfi
