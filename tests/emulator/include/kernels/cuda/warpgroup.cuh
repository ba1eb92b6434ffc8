// Takes the place of the product's header of this name. A copy lands at once, and a product reads
// its operands only when it is awaited, so that a missing wait or an early release changes the
// result.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace sfi::cuda {

class SharedBarrier {
 public:
  void start(int count) {
    count_ = missing_ = static_cast<uint16_t>(count);
    bytes_ = phase_ = 0;
    is_awaited_ = true;
  }
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int bytes) {
    emulator::require(missing_-- > 0, "a barrier has too many arrivals");
    add_bytes(bytes);
  }
  void add_bytes(int bytes) {
    bytes_ += bytes;
    if (missing_ > 0 || bytes_ != 0) return;
    emulator::require(is_awaited_, "a barrier ends two phases with no wait between");
    is_awaited_ = false;
    missing_ = count_;
    phase_ ^= 1;
  }
  void wait(int phase) {
    emulator::wait_until([&] { return phase_ != (phase & 1); });
    is_awaited_ = true;
    __syncwarp();
  }

 private:
  int32_t bytes_;
  uint16_t count_, missing_, phase_;
  bool is_awaited_;  // the last phase
};

template <int kTokens>
struct Slab {
  static constexpr int kChannels = 64;

  Bf16 elements[kTokens][kChannels];  // not swizzled
};

template <int kTokens>
struct SlabSource {
  const Bf16* data;
  int64_t num_lists, list_tokens, channels;

  static SlabSource of(const Bf16* data, int64_t num_lists, int64_t list_tokens, int64_t channels) {
    emulator::require(num_lists > 0, "a tensor map is empty");
    return {data, num_lists, list_tokens, channels};
  }

  void start_copy(Slab<kTokens>& to, int list, int first_token, int first_channel,
                  SharedBarrier& landed) const {
    emulator::check_shared_row(&to);
    emulator::require(list < num_lists, "a copy starts outside its tensor map");
    to = {};
    for (int token = std::max(-first_token, 0); token < kTokens; ++token) {
      std::copy_n(data + (list * list_tokens + first_token + token) * channels + first_channel,
                  Slab<kTokens>::kChannels, to.elements[token]);
    }
    landed.add_bytes(-int{sizeof to});
  }
};

template <int kCount>
void lower_registers() {}

template <int kCount>
void raise_registers() {}

template <bool kOverTokens, int kOctets, int kSteps, int kTokens, int kSlabs>
void start_product(float (&c)[kOctets][4], const uint32_t (&a)[kSteps][4],
                   const Slab<kTokens> (&slabs)[kSlabs]) {
  emulator::start_product([&] {
    if (!kOverTokens) std::memset(c, 0, sizeof c);
    emulator::multiply_slabs(
        {c[0], a[0], 8 * kOctets, 16 * kSteps, slabs[0].elements[0], kTokens, kOverTokens});
  });
}

template <int kLater, int kOctets>
void finish_product(float (& /*c*/)[kOctets][4]) {
  emulator::finish_products(kLater);
}

}  // namespace sfi::cuda
