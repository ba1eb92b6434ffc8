// How tiles of keys and values reach shared memory, two stages deep, for each KV type.
//
// All of a block's threads call `start_copy`, and `widen` once everyone's copies have landed.
// Tokens that are not there become zeros: the memory behind them may hold anything.
#pragma once

#include "kernels/cuda/int8_rows.cuh"
#include "kernels/cuda/warp_queries.cuh"

namespace sfi::cuda {

inline constexpr int kChunk = 8;  // elements in the 16 bytes that a copy or a matrix row moves
inline constexpr int kStages = 2;

// In bf16, and swizzled, so that the same chunk of eight successive tokens lies in eight different
// banks.
template <int kDim>
struct Tile {
  static constexpr int kRowChunks = kDim / kChunk;

  uint4 chunks[kTileTokens * kRowChunks];

  // Written so that chunks eight apart share one computed address, which saves registers.
  __device__ uint4* at(unsigned token, unsigned chunk) {
    return &chunks[token * kRowChunks + chunk / 8 * 8 + (chunk % 8 ^ token % 8)];
  }
};

// Adds the products of 16 queries with the keys from `first` on, over one step of 16 channels.
template <int kDim, int kOctets>
__device__ void add_logits(float (&logits)[kOctets][4], const uint32_t (&queries)[4],
                           Tile<kDim>& tile, int first, int step) {
  const int lane = lane_index();
  SFI_UNROLL
  for (int n = 0; n < kOctets / 2; ++n) {
    uint32_t keys[4];
    load_matrices<false>(
        keys, tile.at(first + n * 16 + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    mma(logits[2 * n], queries, keys[0], keys[1]);
    mma(logits[2 * n + 1], queries, keys[2], keys[3]);
  }
}

template <int kDim>
struct TilePair {
  Tile<kDim> keys, values;
};

template <KvType kType, int kDim, int kThreads>
struct Stages;

template <int kDim, int kThreads>
struct Stages<KvType::bf16, kDim, kThreads> {
  static constexpr int kRowSize = kDim;
  static constexpr int kRowChunks = Tile<kDim>::kRowChunks;

  TilePair<kDim> stages[kStages];

  __device__ void start_copy(int tile, const Bf16* keys, int num_tokens) {
    constexpr int kSteps = kTileTokens * kRowChunks / kThreads;
    constexpr int kAtOnce = kDim == 256 ? 2 : kSteps;  // more addresses would spill
    TilePair<kDim>& stage = stages[tile % kStages];
    SFI_NO_UNROLL
    for (int first = 0; first < kSteps; first += kAtOnce) {
      SFI_UNROLL
      for (int step = 0; step < kAtOnce; ++step) {
        const int index = (first + step) * kThreads + thread_index();
        const int token = index / kRowChunks;
        const Bf16* key = keys + index * kChunk;
        copy_async(stage.keys.at(token, index % kRowChunks), key, token < num_tokens);
        copy_async(stage.values.at(token, index % kRowChunks), key + kPageTokens * kRowSize,
                   token < num_tokens);
      }
    }
  }

  __device__ void widen(int /*tile*/) {}

  __device__ TilePair<kDim>& tiles(int tile) { return stages[tile % kStages]; }

  __device__ float squared_norm(int tile, int token) {
    float squares = 0;
    for (int chunk = 0; chunk < kRowChunks; ++chunk)
      squares += squares_of(*tiles(tile).keys.at(token, chunk));
    return squares;
  }
};

// A row is aligned to only four bytes, but a tile is to 16. So tiles are copied as they are stored,
// and one at a time is widened.
template <int kDim, int kThreads>
struct Stages<KvType::int8, kDim, kThreads> {
  static constexpr int kRowBytes = int8_row_bytes(kDim);
  static constexpr int kRowSize = kRowBytes / sizeof(Bf16);
  static constexpr int kRowChunks = Tile<kDim>::kRowChunks;
  static constexpr int kCopyBytes = sizeof(uint4);

  struct Row {
    uint32_t words[kDim / 4];
    Int8Tail tail;
  };
  static_assert(sizeof(Row) == kRowBytes && kTileTokens * kRowBytes % kCopyBytes == 0);

  TilePair<kDim> widened;
  struct {
    Row keys[kTileTokens], values[kTileTokens];
  } stages[kStages];

  __device__ void start_copy(int tile, const Bf16* keys, int num_tokens) {
    auto& stage = stages[tile % kStages];
    for (int index = thread_index(); index < kTileTokens * kRowBytes / kCopyBytes;
         index += kThreads) {
      const Bf16* key = keys + index * kChunk;
      const bool is_there = index * kCopyBytes < num_tokens * kRowBytes;
      copy_async(reinterpret_cast<uint4*>(stage.keys) + index, key, is_there);
      copy_async(reinterpret_cast<uint4*>(stage.values) + index, key + kPageTokens * kRowSize,
                 is_there);
    }
  }

  // A copy may end inside the first absent row, but before its tail, so that row's scale is zero.
  __device__ void widen(int tile) {
    const auto& stage = stages[tile % kStages];
    constexpr int kSteps = kTileTokens * kRowChunks / kThreads;
    constexpr int kAtOnce = kDim == 256 ? 1 : std::min(kSteps, 4);
    SFI_NO_UNROLL
    for (int first = 0; first < kSteps; first += kAtOnce) {
      SFI_UNROLL
      for (int step = 0; step < kAtOnce; ++step) {
        const int index = (first + step) * kThreads + thread_index();
        const int token = index / kRowChunks;
        const int chunk = index % kRowChunks;
        *widened.keys.at(token, chunk) = widen_chunk(stage.keys[token], chunk);
        *widened.values.at(token, chunk) = widen_chunk(stage.values[token], chunk);
      }
    }
    __syncthreads();  // every row is widened
  }

  __device__ TilePair<kDim>& tiles(int /*tile*/) { return widened; }

  __device__ float squared_norm(int tile, int token) {
    return low_bf16(stages[tile % kStages].keys[token].tail.squared_norm.bits);
  }

  __device__ static uint4 widen_chunk(const Row& row, int chunk) {
    const float scale = low_bf16(row.tail.scale.bits);
    const uint32_t low = row.words[2 * chunk];
    const uint32_t high = row.words[2 * chunk + 1];
    return {widen_pair<0>(low, scale), widen_pair<2>(low, scale), widen_pair<0>(high, scale),
            widen_pair<2>(high, scale)};
  }
};

}  // namespace sfi::cuda
