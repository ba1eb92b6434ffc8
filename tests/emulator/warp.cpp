#include "tests/emulator/warp.h"

#include "tests/emulator/fragments.h"
#include "tests/emulator/threads.h"

namespace sfi::emulator {
namespace {

using Operands = std::array<void*, kLanes>;

template <typename T>
T& of_lane(const Operands& operands, int lane) {
  return *static_cast<T*>(operands[lane]);
}

template <typename Half>
float half_of(const uint32_t* words, int i) {
  return to_float(Half{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))});
}

struct Load {
  uint32_t* fragments;
  const uint16_t* row;
};

template <bool kTransposed>
void load_all(const Operands& all) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto element = [&](int i) -> uint32_t {
      const Place place = loaded_element(lane, i, kTransposed);
      return of_lane<Load>(all, place.row).row[place.column];
    };
    for (int word = 0; word < 4; ++word) {
      of_lane<Load>(all, lane).fragments[word] = element(2 * word) | (element(2 * word + 1) << 16);
    }
  }
}

struct Product {
  float* c;
  const uint32_t* a;
  std::array<uint32_t, 2> b;
};

template <typename Half>
void multiply_all(const Operands& all) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = of_lane<Product>(all, lane);
    for (int i = 0; i < 8; ++i)
      a[mma_a(lane, i).row][mma_a(lane, i).column] = half_of<Half>(own.a, i);
    for (int i = 0; i < 4; ++i)
      b[mma_b(lane, i).row][mma_b(lane, i).column] = half_of<Half>(own.b.data(), i);
  }
  float c[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
#pragma omp simd
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      of_lane<Product>(all, lane).c[i] += c[mma_c(lane, i).row][mma_c(lane, i).column];
  }
}

void multiply_all_slabs(const Operands& all) {
  constexpr int kMostSize = 128;
  const auto& shape = of_lane<SlabProduct>(all, 0);
  float a[16][kMostSize];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < shape.depth / 2; ++i) {
      const Place place = mma_a(lane, i % 8);
      a[place.row][i / 8 * 16 + place.column] = half_of<Bf16>(of_lane<SlabProduct>(all, lane).a, i);
    }
  }
  float c[16][kMostSize] = {};
  for (int k = 0; k < shape.depth; ++k) {
    float b[kMostSize];
    for (int column = 0; column < shape.width; ++column) {
      const int token = shape.is_over_tokens ? k : column;
      const int channel = shape.is_over_tokens ? column : k;
      b[column] =
          to_float(shape.slabs[(channel / 64 * shape.num_tokens + token) * 64 + channel % 64]);
    }
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < shape.width; ++column) c[row][column] += a[row][k] * b[column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < shape.width / 2; ++i) {
      const Place place = mma_c(lane, i % 4);
      of_lane<SlabProduct>(all, lane).c[i] += c[place.row][i / 4 * 8 + place.column];
    }
  }
}

}  // namespace

void multiply_slabs(SlabProduct product) { in_warp(multiply_all_slabs, &product); }

uint64_t shuffle_xor(uint64_t value, int distance) {
  struct Shuffle {
    uint64_t given, taken;
    int distance;
  } own{value, 0, distance};
  in_warp(
      [](const Operands& all) {
        for (int lane = 0; lane < kLanes; ++lane) {
          auto& each = of_lane<Shuffle>(all, lane);
          each.taken = of_lane<Shuffle>(all, lane ^ each.distance).given;
        }
      },
      &own);
  return own.taken;
}

unsigned ballot(bool vote) {
  unsigned own = vote ? 1 : 0;
  in_warp(
      [](const Operands& all) {
        unsigned votes = 0;
        for (int lane = 0; lane < kLanes; ++lane) votes |= of_lane<unsigned>(all, lane) << lane;
        for (int lane = 0; lane < kLanes; ++lane) of_lane<unsigned>(all, lane) = votes;
      },
      &own);
  return own;
}

void load_matrices(uint32_t* fragments, const void* row, bool transposed) {
  check_shared_row(row);
  Load own{fragments, static_cast<const uint16_t*>(row)};
  in_warp(transposed ? load_all<true> : load_all<false>, &own);
}

void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, DType type) {
  Product own{c, a, {b0, b1}};
  in_warp(type == DType::f16 ? multiply_all<F16> : multiply_all<Bf16>, &own);
}

}  // namespace sfi::emulator
