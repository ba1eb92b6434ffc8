#include "measure/check/link_speed.h"

#include "common/median.h"

namespace sfi {

std::vector<LinkSpeed> time_links(Device& device, Communicator& communicator) {
  constexpr int kRepeats = 9;
  const HeadShape heads{8, 2, 64};
  std::vector<LinkSpeed> speeds;
  DeviceArray<float> buffer(device);
  for (const int64_t num_rows : {1, 4, 15, 64, 256}) {
    const Blocks rows = Blocks::equal(communicator.size(), num_rows);
    const Blocks floats = rows.times(partial_size(heads));
    buffer.assign(std::vector<float>(floats.total()));
    const auto median_seconds = [&](LinkRoute route) {
      std::vector<double> times(kRepeats);
      for (double& time : times) {
        const Clock::time_point start = Clock::now();
        communicator.all_gather(buffer.span(), floats, route);
        communicator.merge_partials(heads, buffer.span(), rows, route);
        device.synchronize();
        time = seconds_since(start);
      }
      return median(times);
    };
    speeds.push_back({floats.size(0) * int64_t{sizeof(float)}, median_seconds(LinkRoute::ring),
                      median_seconds(LinkRoute::direct)});
  }
  return speeds;
}

// Several go between two waits, as in a step.
std::vector<ReductionSpeed> time_reductions(Device& device, Group& group) {
  constexpr int64_t kRowFloats = 4096;
  constexpr int kRepeats = 5, kAtOnce = 8;
  std::vector<ReductionSpeed> speeds;
  DeviceArray<float> buffer(device);
  for (const int64_t num_rows : {1, 16, 256}) {
    buffer.assign(std::vector<float>(num_rows * kRowFloats));
    std::vector<double> times(kRepeats);
    for (double& time : times) {
      const Clock::time_point start = Clock::now();
      for (int i = 0; i < kAtOnce; ++i) group.average(buffer.span());
      device.synchronize();
      time = seconds_since(start) / kAtOnce;
    }
    speeds.push_back({buffer.span().size_bytes(), median(times)});
  }
  return speeds;
}

}  // namespace sfi
