#include <cmath>

#include "common/clock.h"
#include "common/random.h"
#include "kernels/cpu/amx.h"

namespace sfi::cpu {
namespace {

// Its elements are small integers, so every sum is exact and both kinds of kernel must agree.
class TrialProduct {
 public:
  TrialProduct(const MatrixKernels& kernels, int64_t num_rows, int64_t num_steps, int64_t width)
      : kernels_(kernels),
        depth_(num_steps / kernels.values_per_word),
        a_(num_rows * depth_),
        b_(depth_ * width),
        c_(num_rows * width, 1.0F),
        args_{a_.data(), depth_,   b_.data(), width, c_.data(),
              width,     num_rows, depth_,    width, true} {
    for (int64_t k = 0; k < depth_; ++k) {
      for (int64_t row = 0; row < num_rows; ++row) a_[row * depth_ + k] = word(row, k);
      for (int64_t column = 0; column < width; ++column)
        b_[k * width + column] = word(num_rows + column, k);
    }
  }

  const std::vector<float>& run() {
    Prefetcher idle{a_.data()};
    kernels_.multiply(args_, idle);
    return c_;
  }

  double best_seconds() {
    constexpr int kRepeats = 50;
    double best = INFINITY;
    for (int i = 0; i < kRepeats; ++i) {
      const Clock::time_point start = Clock::now();
      run();
      best = std::min(best, seconds_since(start));
    }
    return best;
  }

 private:
  float word(int64_t line, int64_t k) const {
    const auto element = [&](int64_t step) {
      return static_cast<float>(random_bits(line, step) % 15) - 7;
    };
    return kernels_.values_per_word == 1
               ? element(k)
               : pair_word(to_bf16(element(2 * k)), to_bf16(element(2 * k + 1)));
  }

  const MatrixKernels& kernels_;
  int64_t depth_;
  std::vector<float> a_, b_, c_;
  ProductArgs args_;
};

}  // namespace

std::optional<std::string> find_fault_of_tiles(const MatrixKernels& tiles,
                                               const MatrixKernels& f32) {
  // This shape has whole and cut tiles, alone and in pairs.
  if (TrialProduct(tiles, 37, 86, 48).run() != TrialProduct(f32, 37, 86, 48).run())
    return "it gives wrong results";
  if (TrialProduct(tiles, 48, 256, 64).best_seconds() >=
      TrialProduct(f32, 48, 256, 64).best_seconds())
    return "it is slower here than the f32 kernels";
  return std::nullopt;
}

}  // namespace sfi::cpu
