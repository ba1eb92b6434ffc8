// How prefills share the time of a slow step.
#pragma once

#include <span>

#include "coordinator/engine/step_cost.h"
#include "worker/plan.h"

namespace sfi {

// The most rows of prefill in a slow step, unless --max-chunk is given. A page for each rank keeps
// all of them busy in the matrix products, and a GPU needs more rows than that.
inline int64_t default_chunk_rows(bool is_gpu, int num_ranks) {
  return int64_t{is_gpu ? 4 : 1} * kPageTokens * std::max(num_ranks, 2);
}
// That default grows by this factor while pages are streamed, to pay for reading them.
inline constexpr int64_t kStreamedChunkFactor = 4;

struct Chunk {
  SequenceId sequence = 0;
  int64_t position = 0;
  int64_t rows_left = 0;  // before the prompt's tail
  int64_t num_rows = 0;   // in this step
};

struct ChunkRoom {
  double seconds;
  int64_t num_rows;
};

// The prefill with the least work left.
Chunk& nearest_to_its_end(std::span<Chunk> chunks, const StepCost& cost);

// Sets each chunk's `num_rows`; `chunks` is in order of arrival. Half of the room goes to the
// prefills with the least work left, so that short ones overtake long ones, and the rest to the
// oldest, so that none starves. The first in each order gets at least its `least_chunk_rows`.
void size_chunks(std::span<Chunk> chunks, const StepCost& cost, const ChunkRoom& room);

}  // namespace sfi
