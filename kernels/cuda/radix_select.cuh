// Finding and keeping the highest of many keys, in one block and without sorting.
#pragma once

#include "kernels/cuda/block.cuh"
#include "kernels/selector_ops.h"

namespace sfi::cuda {

// `Mass` is a type that atomicAdd takes. Only `unsigned` has an instruction in shared memory.
template <typename Mass>
struct RadixItem {
  uint64_t key;
  Mass mass;
};

template <typename Mass>
struct RadixRoom {
  static constexpr int kBins = 256;
  Mass bins[kBins];
  Mass wanted;  // from within the chosen bin
  int chosen;
  bool done;

  // One warp finds the highest bin at which the sum from above reaches `needed`, or else the
  // lowest.
  __device__ void choose(Mass needed) {
    constexpr int kLaneBins = kBins / kWarpSize;
    const int top = kBins - 1 - lane_index() * kLaneBins;
    Mass own = 0;
    for (int i = 0; i < kLaneBins; ++i) own += bins[top - i];
    Mass above = warp_scan(own, Mass{0}, Add()).before;
    for (int bin = top; bin > top - kLaneBins && above < needed; above += bins[bin--]) {
      if (above + bins[bin] < needed && bin > 0) continue;
      chosen = bin;
      wanted = needed - above;
      done = bins[bin] <= wanted;
    }
  }
};

// Returns a threshold such that the keys that reach it are the fewest highest ones whose masses add
// up to `wanted`, or all of them if they fall short. `item_at(i)` gives each of `count` items,
// whose keys have `key_bits` bits. It reads the items once for each byte that it must settle.
template <typename Mass, typename ItemAt>
__device__ uint64_t radix_select(int count, ItemAt item_at, Mass wanted, int key_bits,
                                 RadixRoom<Mass>& room) {
  uint64_t prefix = 0;
  uint64_t settled = 0;  // a mask
  for (int shift = key_bits - 8; shift >= 0; shift -= 8) {
    for (int bin = thread_index(); bin < RadixRoom<Mass>::kBins; bin += block_size())
      room.bins[bin] = 0;
    __syncthreads();
    // Most keys share their first bytes, so a thread adds up a run in one bin before it touches it.
    int run_bin = 0;
    Mass run = 0;
    for_each_item(count, item_at, [&](int /*index*/, const RadixItem<Mass>& item) {
      if (item.mass == 0 || (item.key & settled) != prefix) return;
      const auto bin = static_cast<int>((item.key >> shift) & 0xFFU);
      if (bin != run_bin && run != 0) {
        atomicAdd(&room.bins[run_bin], run);
        run = 0;
      }
      run_bin = bin;
      run += item.mass;
    });
    if (run != 0) atomicAdd(&room.bins[run_bin], run);
    __syncthreads();
    if (warp_index() == 0) room.choose(wanted);
    __syncthreads();
    prefix |= static_cast<uint64_t>(room.chosen) << shift;
    settled |= uint64_t{0xFF} << shift;
    wanted = room.wanted;
    if (room.done) break;
  }
  return prefix;
}

struct KeepRoom {
  RadixRoom<unsigned> radix;
  ReduceRoom reduce;
};

// The least of the `budget` best of `count` candidates, or a little less. The zeros that stand for
// no candidate are below it.
template <typename CandidateAt>
__device__ RankedCandidate least_kept(int count, CandidateAt candidate_at, int32_t budget,
                                      KeepRoom& room) {
  const auto item_at = [&](int i) {
    const RankedCandidate candidate = candidate_at(i);
    return RadixItem<unsigned>{candidate, candidate != 0 ? 1U : 0U};
  };
  return Max()(radix_select(count, item_at, static_cast<unsigned>(budget), 64, room.radix),
               uint64_t{1});
}

// Writes those that reach `least`, in their order, and returns how many they are. Each warp takes
// one stretch, so that the block meets only once.
template <typename CandidateAt>
__device__ int keep_from(RankedCandidate least, int count, CandidateAt candidate_at,
                         RankedCandidate* kept, KeepRoom& room) {
  const int stretch = (count + block_size() - 1) / block_size() * kWarpSize;
  const int first = warp_index() * stretch + lane_index();
  const auto own = [&](int i) { return first + i < count ? candidate_at(first + i) : 0; };
  int num_own = 0;
  SFI_UNROLL_4
  for (int i = 0; i < stretch; i += kWarpSize) num_own += int{own(i) >= least};
  const Scanned<int> counts = block_scan(num_own, 0, Add(), room.reduce);
  int place = warp_reduce(counts.before, Min());
  for (int i = 0; i < stretch; i += kWarpSize) {
    const RankedCandidate candidate = own(i);
    const unsigned votes = __ballot_sync(kWholeWarp, candidate >= least);
    if (candidate >= least) kept[place + __popc(votes & ((1U << lane_index()) - 1))] = candidate;
    place += __popc(votes);
  }
  return counts.total;
}

template <typename CandidateAt>
__device__ int keep_best(int count, CandidateAt candidate_at, int32_t budget, RankedCandidate* kept,
                         KeepRoom& room) {
  return keep_from(least_kept(count, candidate_at, budget, room), count, candidate_at, kept, room);
}

// How many of `sorted`, which is in order of position, lie before `position`.
__device__ inline int count_before(const RankedCandidate* sorted, int size, int32_t position) {
  int low = 0;
  for (int high = size; low < high;) {
    const int middle = (low + high) / 2;
    if (position_of(sorted[middle]) < position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

inline constexpr int kMaxKeepThreads = 512;

inline int64_t threads_to_keep(int64_t count) {
  return std::clamp<int64_t>(round_up(count / 8, kWarpSize), 64, kMaxKeepThreads);
}

}  // namespace sfi::cuda
