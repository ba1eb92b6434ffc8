#include "tests/comm/world.h"
#include "tests/support/cluster.h"

namespace sfi::test {

namespace {

void on_threads(bool in_one_group,
                const std::function<void(Device&, ControlChannel&, Links&)>& body) {
  for (const DeviceKind* kind : {&device_kinds().front(), find_device_kind("EmulatedCuda")}) {
    if (kind == nullptr) continue;
    for (const int num_ranks : {1, 2, 3, 5}) {
      run_as_threads(num_ranks, [&](Job& job) {
        ControlChannel control(job, Seconds(60));
        const std::unique_ptr<Device> device = kind->make(1);
        const Split split{in_one_group ? num_ranks : 1};
        Links links(*device, job, control,
                    kind->open_tensors(job, *device, control, split.group_size), split);
        body(*device, control, links);
      });
    }
  }
}

}  // namespace

void on_every_rank(const std::function<void(const Rank&)>& body) {
  on_threads(false, [&](Device& device, ControlChannel& control, Links& links) {
    body({device, control, links.ring});
  });
}

void on_every_member(const std::function<void(Device&, Group&)>& body) {
  on_threads(true,
             [&](Device& device, ControlChannel&, Links& links) { body(device, links.group); });
}

}  // namespace sfi::test
