#include "kernels/cpu/amx.h"

#include <gmock/gmock.h>

#include <thread>

#include "tests/support/emulated_kernels.h"

namespace sfi::cpu {
namespace {

using testing::HasSubstr;
using testing::Optional;

const MatrixKernels& emulated_tiles() {
  static const MatrixKernels kernels = emulated_amx_kernels(emulated_avx512_bf16_kernels());
  return kernels;
}

const MatrixKernels& f32_kernels() {
  static const MatrixKernels kernels = supported_vector_kernels().at(0).f32;
  return kernels;
}

template <const MatrixKernels& (*kKernels)()>
void multiply_after_a_wait(const ProductArgs& args, Prefetcher& ahead) {
  std::this_thread::sleep_for(std::chrono::milliseconds(args.depth >= 128 ? 20 : 0));
  kKernels().multiply(args, ahead);
}

template <const MatrixKernels& (*kKernels)()>
MatrixKernels slowed() {
  MatrixKernels kernels = kKernels();
  kernels.block_rows = emulated_tiles().block_rows;
  kernels.multiply_block = multiply_after_a_wait<kKernels>;
  return kernels;
}

TEST(Amx, IsUsedOnlyIfItIsFaster) {
  EXPECT_EQ(find_fault_of_tiles(emulated_tiles(), slowed<f32_kernels>()), std::nullopt);
  EXPECT_THAT(find_fault_of_tiles(slowed<emulated_tiles>(), f32_kernels()),
              Optional(HasSubstr("slower")));
}

TEST(Amx, IsNotUsedIfItLosesARowOrAWord) {
  MatrixKernels wrong = emulated_tiles();
  wrong.multiply_block = [](const ProductArgs& given, Prefetcher& ahead) {
    ProductArgs args = given;
    --args.num_rows;
    emulated_tiles().multiply(args, ahead);
  };
  EXPECT_THAT(find_fault_of_tiles(wrong, f32_kernels()), Optional(HasSubstr("wrong")));
  wrong.multiply_block = [](const ProductArgs& given, Prefetcher& ahead) {
    ProductArgs args = given;
    --args.depth;
    emulated_tiles().multiply(args, ahead);
  };
  EXPECT_THAT(find_fault_of_tiles(wrong, f32_kernels()), Optional(HasSubstr("wrong")));
}

}  // namespace
}  // namespace sfi::cpu
