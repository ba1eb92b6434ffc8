// Arguments of the operations on the states of windowed and DeltaNet layers.
#pragma once

#include "kernels/dense_ops.h"

namespace sfi {

// Rows of floats to copy. With a negative `from`, they become zeros.
struct BlockMove {
  int64_t from = -1, to = 0;
  int32_t width = 0, num_rows = 1;
  int32_t from_stride = 0, to_stride = 0;
};

// Copies bits. No move reads what another writes.
struct CopyBlocksArgs {
  DeviceSpan<const float> from;
  DeviceSpan<float> to;
  DeviceSpan<const BlockMove> moves;
  int64_t most_floats = 0;  // of any move
};

// Of all of a layer's heads, even where an operation takes only some.
struct DeltaWeights {
  Weight taps;                   // [queries, keys, values][taps], the row's own last
  Weight log_rates, decay_bias;  // [value heads]
  Norm norm;
};

// Consecutive rows of one sequence.
struct DeltaRun {
  int32_t first_row = 0, num_rows = 0;  // with no rows, nothing is read or written
  int32_t num_repeats = 0;  // rows of padding after those, which get the last one's output
  // Where the states before and after begin in StatePieces::pages. The one after may be the one
  // before, and is not written if `to` is negative.
  int32_t from = 0, to = -1;
};

// Where one value head finds what it needs.
struct DeltaHead {
  int32_t key_dim;
  int32_t query, key, value, gate, beta, decay;  // first columns of the inputs
  int32_t query_taps, key_taps, value_taps;      // first rows of the taps
  int32_t index;                                 // among all of the layer's value heads

  // A head's channels are its query's, its key's and its value's.
  constexpr int32_t column_of(int32_t channel) const { return find(channel, query, key, value); }
  constexpr int32_t taps_of(int32_t channel) const {
    return find(channel, query_taps, key_taps, value_taps);
  }

 private:
  constexpr int32_t find(int32_t channel, int32_t first, int32_t second, int32_t third) const {
    if (channel < key_dim) return first + channel;
    return channel < 2 * key_dim ? second + channel - key_dim : third + channel - 2 * key_dim;
  }
};

// `num_all_heads` is the number of value heads in the whole layer.
constexpr DeltaHead delta_head(const DeltaShape& shape, int32_t num_all_heads, int32_t head) {
  const int32_t count = shape.values_per_key, key_dim = shape.key_dim, value_dim = shape.value_dim;
  const int32_t of_keys = head / count, within = head % count;
  const int32_t all_keys = num_all_heads / count * key_dim;
  DeltaHead own{key_dim};
  own.index = shape.first_key_head * count + head;
  own.query_taps = (shape.first_key_head + of_keys) * key_dim;
  own.key_taps = all_keys + own.query_taps;
  own.value_taps = 2 * all_keys + own.index * value_dim;
  const int32_t keys = shape.num_key_heads * key_dim;
  const int32_t betas = 2 * (keys + shape.output_size());
  if (shape.is_grouped) {
    own.query = of_keys * 2 * (key_dim + count * value_dim);
    own.key = own.query + key_dim;
    own.value = own.key + key_dim + within * value_dim;
    own.gate = own.value + count * value_dim;
    own.beta = betas + of_keys * 2 * count + within;
    own.decay = own.beta + count;
  } else {
    own.query = of_keys * key_dim;
    own.key = keys + own.query;
    own.value = 2 * keys + head * value_dim;
    own.gate = own.value + shape.output_size();
    own.beta = betas + head;
    own.decay = own.beta + shape.num_value_heads();
  }
  return own;
}

// Where the heads' states lie. Each sequence's is cut into pages.
struct StatePieces {
  DeviceSpan<float> memory;
  DeviceSpan<const int64_t> pages;  // offsets in `memory`
  int64_t piece_size = 0;
  int64_t first_piece = 0;  // of a sequence's, for the operation's first head
  int64_t pieces_per_page = INT32_MAX;

  constexpr float* piece(int32_t first_page, int32_t head) const {
    const int64_t index = first_piece + head;
    return memory.address() + pages.address()[first_page + index / pieces_per_page] +
           index % pieces_per_page * piece_size;
  }
};

inline constexpr float kDeltaNormEpsilon = 1e-6F;

// Gated DeltaNet, from a layer's projected rows to the input of its output matrix. A head's
// channels pass a causal convolution and SiLU. Its q and k then get a length of 1, and q is divided
// by the root of its size. For each row in turn, with the head's matrix S:
//
//   S *= exp(-exp(log_rate) * softplus(decay + decay_bias))
//   S += sigmoid(beta) * k (v - S'k)'
//   output = norm(S'q) * silu(gate)
//
// A head's state is one piece: S as [key_dim][value_dim], and then the convolution's last inputs as
// [taps - 1][channels], oldest first.
struct DeltaArgs {
  DeltaShape shape;
  const DeltaWeights& weights;
  Rows inputs, outputs;
  DeviceSpan<const DeltaRun> runs;
  StatePieces states;

  DeltaHead head(int32_t index) const {
    return delta_head(shape, static_cast<int32_t>(weights.log_rates.columns), index);
  }
};

}  // namespace sfi
