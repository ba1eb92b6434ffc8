// Where the rows of a slow step go for a layer that has a state. Every rank works this out from the
// step's layout.
//
// A span's rows must pass through its state in order, so they go to its decoding rank, which has
// the state. The DeltaNet heads of a long span are divided between ranks instead. Each of those
// gets its heads' columns of the rows, and its heads' part of the state for the time of the layer.
#pragma once

#include "kvstore/state_layout.h"
#include "worker/slow/step_layout.h"

namespace sfi {

// Offsets count floats, in one buffer for all of a layer's inputs, outputs and travelling states.
struct StateRoutes {
  // Some heads of one span, which this rank mixes.
  struct Task {
    const SpanLayout* span;
    Range key_heads;
    int64_t inputs = 0, outputs = 0, state = 0;
  };
  // Every message that goes out before the mixing has one that comes back after it.
  struct Message {
    int peer;
    Range before, after;
  };

  StateRoutes() = default;
  StateRoutes(const StepLayout& layout, const Forward& forward, int rank);

  int64_t buffer_size = 0;
  int64_t input_size = 0, output_size = 0;  // of a row with all heads
  // Those with all heads use the state where it lies. Their rows lie end to end.
  std::vector<Task> whole, parts;
  std::vector<Message> asked, answered;  // of other ranks, and for them
  std::vector<BlockMove> inputs_in;      // from the own rows to the buffer
  std::vector<BlockMove> outputs_out;    // and back
  std::vector<BlockMove> states_in;      // from the pool to the buffer, as many for each layer

 private:
  class Builder;
};

}  // namespace sfi
