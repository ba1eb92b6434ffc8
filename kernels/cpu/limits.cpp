#include "kernels/cpu/limits.h"

#include <array>
#include <numeric>

#include "common/clock.h"
#include "common/median.h"
#include "kernels/device_array.h"

namespace sfi::cpu {
namespace {

constexpr int kTrials = 5;
constexpr int64_t kLeastTrialBytes = 128 * kMiB;
constexpr int64_t kBurnRounds = 4'000'000;

float read_scalar(const float* data, int64_t count, int64_t /*streams*/) {
  return std::reduce(data, data + count);
}

double burn_scalar(int64_t rounds) {
  volatile float opaque = 0.5F;  // keeps the compiler from knowing or dropping the result
  const float factor = opaque;
  std::array<float, 8> chains{1, 2, 3, 4, 5, 6, 7, 8};
  for (int64_t round = 0; round < rounds; ++round) {
    for (float& chain : chains) chain = chain * factor + factor;
  }
  opaque = std::reduce(chains.begin(), chains.end());
  return 2.0 * chains.size() * static_cast<double>(rounds);
}

// `work(thread)` returns the amount that it did.
template <typename Work>
double median_rate(Threads& threads, Work work) {
  std::vector<double> rates(kTrials);
  std::vector<double> amounts(threads.count());
  for (double& rate : rates) {
    const Clock::time_point start = Clock::now();
    threads.for_each(threads.count(),
                     [&](int64_t thread, Scratch&) { amounts[thread] = work(thread); });
    rate = std::reduce(amounts.begin(), amounts.end()) / seconds_since(start);
  }
  return median(rates);
}

}  // namespace

DeviceLimits measure_cpu_limits(Device& device, DeviceBytes scratch, Threads& threads,
                                const KernelSet* kernels) {
  DeviceArray<std::byte> own(device);
  const auto floats =
      (scratch.size() < kLeastTrialBytes ? own.resize(kLeastTrialBytes) : scratch).as<float>();
  // An odd multiple, so that the streams do not all fall in the same cache sets.
  const int64_t share = ((floats.size() / threads.count() / 1024 - 1) | 1) * 1024;
  float* data = floats.address();
  threads.for_each(threads.count(), [&](int64_t thread, Scratch&) {
    std::fill_n(data + thread * share, share, 1.0F);
  });

  const auto read = kernels != nullptr ? kernels->vector.read : read_scalar;
  const auto burn = kernels != nullptr ? kernels->fastest().burn : burn_scalar;
  DeviceLimits limits;
  for (const int64_t streams : {1, 2, 4, 8}) {
    const double rate = median_rate(threads, [&](int64_t thread) {
      [[maybe_unused]] const volatile float sum = read(data + thread * share, share, streams);
      return static_cast<double>(share * sizeof(float));
    });
    limits.bytes_per_second = std::max(limits.bytes_per_second, rate);
  }
  limits.flops = median_rate(threads, [&](int64_t) { return burn(kBurnRounds); });
  return limits;
}

}  // namespace sfi::cpu
