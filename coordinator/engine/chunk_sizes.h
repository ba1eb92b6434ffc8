// How prefills share the time of a slow step.
#pragma once

#include <span>

#include "coordinator/engine/step_cost.h"
#include "worker/plan.h"

namespace sfi {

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

// Sets each `num_rows`; `chunks` is in order of arrival. Half of the room goes to the prefills that
// are nearest to their ends, so that short ones pass long ones, and the rest to the oldest, so that
// none starves. The first of each kind gets at least its `least_chunk_rows`.
void size_chunks(std::span<Chunk> chunks, const StepCost& cost, const ChunkRoom& room);

}  // namespace sfi
