// The tables of a sparse prefill's attention calls. `rows` are all its runs', in order of position,
// and `summaries` are the offsets of this rank's summary pages.
#pragma once

#include "worker/attention_tables.h"

namespace sfi {

inline AttentionTables runs_over(const BlockPlaces& places, const std::vector<AttentionRow>& rows,
                                 const std::vector<AttentionPage>& pages) {
  AttentionTables tables{.rows = rows, .pages = pages};
  for (int32_t run = 0; run < places.num_runs; ++run)
    tables.groups.push_back(
        {run * kPageTokens, kPageTokens, 0, static_cast<int32_t>(pages.size())});
  return tables;
}

// Every row comes after the first page, so it sees all of a summary that starts at position 0.
inline AttentionTables runs_over_means(const BlockPlaces& places,
                                       const std::vector<AttentionRow>& rows,
                                       const std::vector<int64_t>& summaries) {
  AttentionTables tables = runs_over(places, rows, {});
  for (int32_t run = 0; run < places.num_runs; ++run) {
    AttentionGroup& group = tables.groups[run];
    group.first_page = static_cast<int32_t>(tables.pages.size());
    for (int32_t left = places.num_candidates(run); left > 0;
         left -= kPageTokens, ++group.num_pages)
      tables.pages.push_back(
          {summaries.at(group.num_pages), 0, std::min(left, kPageTokens), group.num_pages});
  }
  return tables;
}

inline KvMove summary_move(const HeadShape& heads, const AttentionPage& page,
                           const std::vector<int64_t>& summaries) {
  const int64_t block = int64_t{page.evidence_index} * kBlocksPerPage;
  return {page.offset,
          summaries.at(block / kPageTokens) + block % kPageTokens * heads.kv_row_size()};
}

}  // namespace sfi
