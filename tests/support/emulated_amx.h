// The intrinsics of Intel's tile instructions, in plain C++. A use that would fault is a bug.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "common/bug.h"
#include "common/numbers.h"

namespace sfi::test {

class TileUnit {
 public:
  static TileUnit& of_this_thread() {
    thread_local TileUnit unit;
    return unit;
  }

  // Byte 0 is the palette. Each tile's bytes in a row are from byte 16 on, and its rows from 48.
  void configure(const void* config) {
    std::array<uint8_t, 64> bytes{};
    std::memcpy(bytes.data(), config, bytes.size());
    for (size_t i = 0; i < tiles_.size(); ++i) {
      tiles_[i] = {std::exchange(bytes[48 + i], 0), std::exchange(bytes[16 + 2 * i], 0) / 4};
      expect(tiles_[i].num_rows <= 16 && tiles_[i].num_words <= 16, "tiles of at most 1 KiB");
    }
    expect(bytes == std::array<uint8_t, 64>{1}, "palette 1, with zeros in the reserved bytes");
  }

  void zero(int number) { tile(number).words = {}; }

  void load(int number, const void* from, int64_t stride) {
    Tile& own = tile(number);
    for (int row = 0; row < own.num_rows; ++row) {
      std::memcpy(own.words[row].data(), static_cast<const std::byte*>(from) + row * stride,
                  own.num_words * sizeof(float));
    }
  }

  void store(int number, void* to, int64_t stride) {
    const Tile& own = tile(number);
    for (int row = 0; row < own.num_rows; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * stride, own.words[row].data(),
                  own.num_words * sizeof(float));
    }
  }

  void multiply(int sums, int left, int right) {
    Tile& c = tile(sums);
    const Tile &a = tile(left), &b = tile(right);
    expect(sums != left && sums != right && left != right && c.num_rows == a.num_rows &&
               a.num_words == b.num_rows && c.num_words == b.num_words,
           "three tiles whose shapes fit");
    for (int row = 0; row < c.num_rows; ++row) {
      for (int k = 0; k < a.num_words; ++k) {
        const float low = half(a.words[row][k], 0), high = half(a.words[row][k], 1);
        for (int i = 0; i < 16; ++i)
          c.words[row][i] += low * half(b.words[k][i], 0) + high * half(b.words[k][i], 1);
      }
    }
  }

 private:
  struct Tile {
    int num_rows = 0, num_words = 0;
    std::array<std::array<float, 16>, 16> words{};
  };

  Tile& tile(int number) {
    expect(tiles_.at(number).num_rows > 0, "a tile that this thread has configured");
    return tiles_[number];
  }

  static float half(float word, int index) {
    const auto bits = std::bit_cast<uint32_t>(word);
    return std::bit_cast<float>(index == 0 ? bits << 16 : bits & 0xFFFF0000U);
  }

  std::array<Tile, 8> tiles_;
};

}  // namespace sfi::test

#define _tile_loadconfig sfi::test::TileUnit::of_this_thread().configure
#define _tile_zero sfi::test::TileUnit::of_this_thread().zero
#define _tile_loadd sfi::test::TileUnit::of_this_thread().load
#define _tile_stored sfi::test::TileUnit::of_this_thread().store
#define _tile_dpbf16ps sfi::test::TileUnit::of_this_thread().multiply
