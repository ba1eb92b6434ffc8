// Chunks that have steps to themselves. Such a chunk is large enough to be efficient, and keeps to
// the latency target by taking only some of the layers in each round.
#include "coordinator/engine/scheduler.h"
#include "coordinator/engine/sparse_prefill.h"

namespace sfi {

bool Scheduler::is_anyone_decoding() const {
  return std::ranges::any_of(running_,
                             [](const auto& entry) { return !entry.second.is_prefilling(); });
}

// While others decode, a small chunk shares their reading of the weights.
bool Scheduler::goes_alone(const SequenceState& state, bool others_decode) const {
  const double fixed = cost_.fixed_seconds(state.length);
  if (state.paused || state.is_sparse_now() || 2 * fixed > settings_.latency_target) return true;
  return !others_decode && cost_.most_parts() > 1 &&
         cost_.rows_within(state.length, settings_.latency_target - fixed) <
             std::min(state.chunk_rows_left(), settings_.max_chunk_rows * 3 / 4);
}

double Scheduler::attention_share(const SequenceState& state, int64_t position) {
  if (!state.request.sparse_rows.holds(position)) return 1;
  return sparse_cost_share(std::min(state.read_factor * usual_read_share(position), 1.0));
}

int64_t Scheduler::most_chunk_rows() const {
  return settings_.max_chunk_rows * (streams() ? settings_.streamed_chunk_factor : 1);
}

// As many as let one layer's attention keep to the target.
int64_t Scheduler::lone_chunk_rows(const SequenceState& state) const {
  Chunk chunk{0, state.length, state.rows_of_one_kind()};
  const double seconds = static_cast<double>(cost_.most_parts()) * settings_.latency_target /
                         attention_share(state, state.length);
  size_chunks({&chunk, 1}, cost_, {seconds - cost_.seconds(cost_.weights()), most_chunk_rows()});
  if (!state.is_sparse_now()) return chunk.num_rows;
  return std::max<int64_t>(chunk.num_rows / kPageTokens, 1) * kPageTokens;
}

// At least one. The last layer costs a chunk little, so it never has a round of its own.
Range Scheduler::next_layers(const SequenceState& state, int64_t num_rows) const {
  const double share = attention_share(state, state.length);
  Range layers{state.paused ? state.paused->next_layer : 0, 1};
  const auto fits = [&](const Range& more) {
    return cost_.seconds(cost_.chunk({state.length, num_rows}, more, share)) <=
           settings_.latency_target;
  };
  while (layers.end() < cost_.num_layers() &&
         (layers.end() + 1 == cost_.num_layers() || fits({layers.first, layers.count + 1})))
    ++layers.count;
  return layers;
}

// The chunk's pages must find room in device memory again in each of its rounds.
void Scheduler::pause_chunk(SequenceState& state, int64_t num_rows, int32_t next_layer) {
  if (state.paused) {
    state.paused->next_layer = next_layer;
    return;
  }
  Reservation& reservation = state.reservation;
  const int64_t written = pools_.context_pages(state.length % kPageTokens + num_rows);
  const bool borrows = settings_.cold_pages > 0 && !reservation.stays_in_device;
  state.paused = {static_cast<int32_t>(num_rows), next_layer,
                  borrows ? std::max<int64_t>(written - reservation.num_written_pages, 0) : 0};
  ledger_.grow_written(reservation, state.paused->num_borrowed);
}

void Scheduler::end_pause(SequenceState& state) {
  if (const std::optional<PausedChunk> paused = std::exchange(state.paused, {}))
    ledger_.grow_written(state.reservation, -paused->num_borrowed);
}

}  // namespace sfi
