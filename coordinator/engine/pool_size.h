#pragma once

#include <cstdint>

#include "kernels/sparse_ops.h"
#include "kvstore/state_layout.h"
#include "kvstore/tier_sizes.h"
#include "worker/options.h"

namespace sfi {

// The pools that rank 0 plans for, and what a sequence of `length` tokens takes of them. Counts are
// of pages on the fullest rank.
struct PoolSize {
  int num_ranks = 1;
  int64_t pages = 0;       // in all tiers
  int64_t cold_pages = 0;  // of those, the ones that are not in device memory
  StateLayout state;

  static PoolSize of(int num_ranks, const ByTier& pages, const ModelConfig& config);

  int64_t device_pages() const { return pages - cold_pages; }

  int64_t context_pages(int64_t length) const;
  static int64_t working_pages(const SfiOptions& options, int64_t length);
  int64_t state_pages(const SfiOptions& options, int64_t length) const {
    return state.live_pages(length, options.mode == Mode::exact);
  }
  // For the mean rows of a sparse prefill that ends at `length`, in device memory.
  int64_t summary_pages(int64_t length) const {
    return ceil_div(context_pages(length), kPagesPerSummary);
  }
  // What only its decoding rank holds, all of it in device memory.
  int64_t decoding_pages(const SfiOptions& options, int64_t length) const {
    return working_pages(options, length) + state_pages(options, length);
  }
  // The most pages that one slow step writes for the sequence, apart from prefill chunks. They need
  // device memory reserved only if the pool has cold tiers, so this is 0 otherwise.
  int64_t written_pages(const SfiOptions& options, int64_t length) const;

  int64_t pages_needed(const SfiOptions& options, int64_t length) const {
    return context_pages(length) + decoding_pages(options, length);
  }
  int64_t device_pages_needed(const SfiOptions& options, int64_t length) const {
    return written_pages(options, length) + decoding_pages(options, length);
  }
  // The longest sequence, prompt and answer, that fits alone.
  int64_t max_length(const SfiOptions& options) const;
};

}  // namespace sfi
