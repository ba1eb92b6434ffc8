#include "coordinator/engine/chunk_sizes.h"

#include <algorithm>
#include <vector>

namespace sfi {
namespace {

constexpr int64_t kRowMultiple = 16;  // fills the kernels' tiles

double work_left(const Chunk& chunk, const StepCost& cost) {
  return cost.rows(chunk.position, chunk.rows_left).flops;
}

// Adds rows to the chunks in `order` while `room` lasts, and returns the room that is left.
ChunkRoom deal(const std::vector<Chunk*>& order, const StepCost& cost, ChunkRoom room) {
  for (Chunk* chunk : order) {
    const int64_t position = chunk->position + chunk->num_rows;
    const double reading = chunk->num_rows > 0 ? 0 : cost.seconds(cost.rows(position, 0));
    int64_t total = chunk->num_rows + cost.rows_within(position, room.seconds - reading);
    if (total < chunk->rows_left) total -= total % kRowMultiple;
    if (chunk == order.front())
      total = std::max(total, round_up(cost.least_chunk_rows(chunk->position), kRowMultiple));
    const int64_t added =
        std::min(std::min(total, chunk->rows_left) - chunk->num_rows, room.num_rows);
    if (added <= 0) continue;
    chunk->num_rows += added;
    room = {room.seconds - reading - cost.row_seconds(position, added), room.num_rows - added};
  }
  return room;
}

}  // namespace

Chunk& nearest_to_its_end(std::span<Chunk> chunks, const StepCost& cost) {
  return *std::ranges::min_element(chunks, {},
                                   [&](const Chunk& chunk) { return work_left(chunk, cost); });
}

void size_chunks(std::span<Chunk> chunks, const StepCost& cost, const ChunkRoom& room) {
  std::vector<Chunk*> by_age;
  for (Chunk& chunk : chunks) by_age.push_back(&chunk);
  std::vector<Chunk*> by_work = by_age;
  std::ranges::stable_sort(by_work, {},
                           [&](const Chunk* chunk) { return work_left(*chunk, cost); });
  const ChunkRoom half{room.seconds / 2, room.num_rows / 2};
  const ChunkRoom unused = deal(by_work, cost, half);
  deal(by_age, cost,
       {half.seconds + unused.seconds, room.num_rows - half.num_rows + unused.num_rows});
}

}  // namespace sfi
