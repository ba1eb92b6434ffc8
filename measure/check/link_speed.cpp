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

}  // namespace sfi
