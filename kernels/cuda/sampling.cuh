// What a block does with a row of logits, whole or a member's share.
#pragma once

#include "common/random.h"
#include "kernels/cuda/block.cuh"

namespace sfi::cuda {

// The likeliest of `count` tokens from `first` on that ranks below `limit`; among equals, the
// first.
__device__ inline RankedCandidate best_below(const float* logits, int first, int count,
                                             RankedCandidate limit, ReduceRoom& room) {
  RankedCandidate best = 0;
  for_each_item(
      count, [&](int i) { return logits[first + i]; },
      [&](int i, float logit) {
        const RankedCandidate ranked = rank_candidate(logit, first + i);
        if (ranked < limit && ranked > best) best = ranked;
      });
  return block_reduce(best, Max(), room);
}

template <typename ValueAt>
__device__ float log_sum_exp(int count, ValueAt value_at, ReduceRoom& room) {
  float highest = kLowest;
  for_each_item(count, value_at,
                [&](int /*index*/, float value) { highest = fmaxf(highest, value); });
  highest = block_reduce(highest, Max(), room);
  float sum = 0;
  for_each_item(count, value_at, [&](int /*index*/, float value) { sum += expf(value - highest); });
  return highest + logf(block_reduce(sum, Add(), room));
}

// Applies a row's mask and edits to `count` tokens from `first` on, with which both arrays start.
template <typename Args>
__device__ void edit_logits(const Args& args, const SampleRow& row, int first, int count,
                            const float* logits, float* edited) {
  for (int i = thread_index(); i < count; i += block_size())
    edited[i] = row.allows(args.masks.address(), first + i) ? logits[i] : kMinusInfinity;
  __syncthreads();
  for (int i = thread_index(); i < row.num_edits; i += block_size()) {
    const LogitEdit edit = args.edits.address()[row.first_edit + i];
    const int index = edit.token - first;
    if (index >= 0 && index < count) edited[index] = edit.apply(edited[index]);
  }
  __syncthreads();
}

// Gumbel-max, as a race: each token's time is an exponential draw over its weight. `weight_at` is
// for `count` tokens from `first` on.
template <typename WeightAt>
__device__ RaceWinner run_race(const SampleRow& row, Token first, int count, WeightAt weight_at,
                               RaceWinner winner, ReduceRoom& room) {
  const uint64_t stream = random_bits(row.sampling.seed, row.position);
  for_each_item(count, weight_at, [&](int index, float weight) {
    if (weight == 0) return;
    const double unit = random_unit(stream, first + index);
    if (1 - unit >= winner.time * weight) return;  // the logarithm is larger still
    const double time = -log(unit) / weight;
    if (time < winner.time) winner = {first + index, time};
  });
  const double shortest = block_reduce(winner.time, Min(), room);
  return {block_reduce(winner.time == shortest ? winner.token : 0, Max(), room), shortest};
}

}  // namespace sfi::cuda
