#pragma once

#include "comm/communicator.h"
#include "comm/group.h"

namespace sfi {

// One rank's links to the others, for one split of a model. Every rank makes them together.
struct Links {
  // `transport` was opened for groups of the same size.
  Links(Device& device, Job& job, ControlChannel& control,
        const std::shared_ptr<TensorTransport>& transport, const Split& split)
      : ring(device, control, transport, split),
        group(device, job, control, Mesh(job.hosts(), split), transport->within_group()) {}

  Communicator ring;
  Group group;
};

}  // namespace sfi
