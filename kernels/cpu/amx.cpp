// Matrix products on Intel's tile registers. The tests compile this file a second time with
// SFI_EMULATE_AMX and intrinsics of their own, so that it runs on any processor.
#include <array>
#include <cstring>
#include <utility>

#include "kernels/cpu/amx.h"

#if defined(SFI_EMULATE_AMX)
#define SFI_AMX
#elif defined(__x86_64__)
#include <asm/prctl.h>
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#define SFI_AMX __attribute__((target("amx-tile,amx-bf16")))
#endif

namespace sfi::cpu {

#ifdef SFI_AMX
namespace {

constexpr int64_t kSide = 16;  // a tile has so many rows, of so many words
constexpr int kNumTiles = 8;

// GCC's intrinsics do not tell the compiler which memory they read.
void finish_stores(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Each thread has its own tiles, and nothing else in the process uses them.
SFI_AMX void configure_tiles() {
  thread_local bool is_configured = false;
  if (std::exchange(is_configured, true)) return;
  struct alignas(64) {
    std::array<uint8_t, 16> palette{1};
    std::array<uint16_t, 16> row_bytes{};
    std::array<uint8_t, 16> num_rows{};
  } config;
  std::fill_n(config.row_bytes.begin(), kNumTiles, kSide * sizeof(float));
  std::fill_n(config.num_rows.begin(), kNumTiles, kSide);
  finish_stores(&config);
  _tile_loadconfig(&config);
  finish_stores(&config);
}

// Where a tile lies. One that an edge of its matrix cuts goes through a copy, padded with zeros.
template <typename Word>
class TilePlace {
 public:
  TilePlace(Word* first, int64_t stride, int64_t rows_left, int64_t words_left = kSide)
      : first_(first),
        stride_(stride),
        num_rows_(std::min(rows_left, kSide)),
        num_words_(std::min(words_left, kSide)) {}

  Word* address() { return is_whole() ? first_ : copy_; }
  int64_t stride_bytes() const { return (is_whole() ? stride_ : kSide) * int64_t{sizeof(float)}; }

  Word* to_load() {
    if (!is_whole()) {
      std::memset(copy_, 0, sizeof copy_);
      for (int64_t row = 0; row < num_rows_; ++row)
        std::copy_n(first_ + row * stride_, num_words_, copy_ + row * kSide);
    }
    finish_stores(address());
    return address();
  }

  void finish_store() {
    finish_stores(address());
    for (int64_t row = 0; !is_whole() && row < num_rows_; ++row)
      std::copy_n(copy_ + row * kSide, num_words_, first_ + row * stride_);
  }

 private:
  bool is_whole() const { return num_rows_ == kSide && num_words_ == kSide; }

  Word* first_;
  int64_t stride_, num_rows_, num_words_;
  alignas(64) float copy_[kSide * kSide];
};

// The intrinsics take only a literal as a tile's number.
#define SFI_LOAD_TILE(number, place)                              \
  {                                                               \
    auto source = place;                                          \
    _tile_loadd(number, source.to_load(), source.stride_bytes()); \
    finish_stores(source.address());                              \
  }
#define SFI_START_SUM(number, place) \
  if (args.accumulate) SFI_LOAD_TILE(number, place) else _tile_zero(number)
#define SFI_STORE_SUM(number, place)                               \
  {                                                                \
    auto target = place;                                           \
    _tile_stored(number, target.address(), target.stride_bytes()); \
    target.finish_store();                                         \
  }

// Tiles 0 to 3 hold up to two by two tiles of `c`, tiles 4 and 5 come from `a`, and 6 and 7 from
// `b`.
template <bool kTwoDown, bool kTwoAcross>
SFI_AMX void multiply_square(const ProductArgs& args, int64_t row, int64_t column,
                             Prefetcher& ahead) {
  const auto c = [&](int64_t down, int64_t across) {
    return TilePlace(args.c + (row + down) * args.c_stride + column + across, args.c_stride,
                     args.num_rows - row - down);
  };
  SFI_START_SUM(0, c(0, 0));
  if constexpr (kTwoAcross) {
    SFI_START_SUM(1, c(0, kSide));
  }
  if constexpr (kTwoDown) {
    SFI_START_SUM(2, c(kSide, 0));
  }
  if constexpr (kTwoDown && kTwoAcross) {
    SFI_START_SUM(3, c(kSide, kSide));
  }
  for (int64_t word = 0; word < args.depth; word += kSide) {
    const auto a = [&](int64_t down) {
      return TilePlace(args.a + (row + down) * args.a_stride + word, args.a_stride,
                       args.num_rows - row - down, args.depth - word);
    };
    const auto b = [&](int64_t across) {
      return TilePlace(args.b + word * args.b_stride + column + across, args.b_stride,
                       args.depth - word);
    };
    SFI_LOAD_TILE(4, a(0))
    SFI_LOAD_TILE(6, b(0))
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kTwoAcross) {
      SFI_LOAD_TILE(7, b(kSide))
      _tile_dpbf16ps(1, 4, 7);
    }
    if constexpr (kTwoDown) {
      SFI_LOAD_TILE(5, a(kSide))
      _tile_dpbf16ps(2, 5, 6);
      if constexpr (kTwoAcross) _tile_dpbf16ps(3, 5, 7);
    }
    for (int64_t i = 0; i < kSide; ++i) ahead.step();
  }
  SFI_STORE_SUM(0, c(0, 0))
  if constexpr (kTwoAcross) SFI_STORE_SUM(1, c(0, kSide))
  if constexpr (kTwoDown) SFI_STORE_SUM(2, c(kSide, 0))
  if constexpr (kTwoDown && kTwoAcross) SFI_STORE_SUM(3, c(kSide, kSide))
}

void multiply_on_tiles(const ProductArgs& args, Prefetcher& given) {
  constexpr std::array kSquares{multiply_square<false, false>, multiply_square<false, true>,
                                multiply_square<true, false>, multiply_square<true, true>};
  configure_tiles();
  Prefetcher ahead = given;
  for (int64_t column = 0; column < args.width; column += 2 * kSide) {
    for (int64_t row = 0; row < args.num_rows; row += 2 * kSide) {
      kSquares.at(2 * size_t{row + kSide < args.num_rows} + size_t{column + kSide < args.width})(
          args, row, column, ahead);
    }
  }
  given = ahead;
}

SFI_AMX double burn_on_tiles(int64_t rounds) {
  constexpr int64_t kRoundsPerTurn = 8;  // so that a round takes about as long as on vectors
  configure_tiles();
  std::array<float, kSide * kSide> words{};
  words.fill(pair_word(to_bf16(0.5F), to_bf16(-0.5F)));
  SFI_LOAD_TILE(4, TilePlace(words.data(), kSide, kSide))
  SFI_LOAD_TILE(6, TilePlace(words.data(), kSide, kSide))
  const int64_t num_turns = ceil_div(rounds, kRoundsPerTurn);
  for (int64_t turn = 0; turn < num_turns; ++turn) {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 6);
    _tile_dpbf16ps(2, 4, 6);
    _tile_dpbf16ps(3, 4, 6);
  }
  return static_cast<double>(num_turns * 4 * (4 * kSide * kSide * kSide));
}

MatrixKernels on_tiles(MatrixKernels pairs) {
  pairs.multiply_block = multiply_on_tiles;
  pairs.block_rows = 2 * kSide;
  pairs.burn = burn_on_tiles;
  return pairs;
}

}  // namespace
#endif

#if defined(SFI_EMULATE_AMX)
MatrixKernels emulated_amx_kernels(const MatrixKernels& pairs) { return on_tiles(pairs); }
#else
std::optional<MatrixKernels> amx_kernels([[maybe_unused]] const MatrixKernels& pairs) {
#ifdef SFI_AMX
  constexpr int kTileData = 18;  // the part of a thread's state that Linux must be asked for
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;  // in EDX, of CPUID's leaf 7
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
      (edx & kTilesAndBf16) == kTilesAndBf16 &&
      syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, kTileData) == 0)
    return on_tiles(pairs);
#endif
  return std::nullopt;
}
#endif

}  // namespace sfi::cpu
