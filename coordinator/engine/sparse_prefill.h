// Which rows a sparse prefill takes, and what they are expected to cost. The scheduler and
// `sfi plan` share these.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/range.h"
#include "kernels/sparse_ops.h"

namespace sfi {

// Before this, choosing would cost about as much as it saves.
inline constexpr int64_t kFirstSparseRow = 5 * kPageTokens;
// At least so many rows at a prompt's end attend densely, since they hold the question.
inline constexpr int64_t kDenseTailRows = kPageTokens;

// Whole pages. A short prompt has none.
inline Range sparse_rows_of(int64_t prompt_tokens) {
  const int64_t end = (prompt_tokens - kDenseTailRows) / kPageTokens * kPageTokens;
  return end > kFirstSparseRow ? Range{kFirstSparseRow, end - kFirstSparseRow} : Range{};
}

// The share of their blocks that rows at `position` read, as Granite does on books at the default
// threshold.
inline double usual_read_share(int64_t position) {
  constexpr double kAllReadUpTo = 1792, kExponent = -0.6;
  return std::pow(std::max(static_cast<double>(position) / kAllReadUpTo, 1.0), kExponent);
}

// Their attention's cost, as a share of dense attention's. Choosing passes over the mean rows
// three times, twice without their values.
inline double sparse_cost_share(double read_share) { return read_share + 2.0 / kBlockTokens; }

}  // namespace sfi
