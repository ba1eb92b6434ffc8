#pragma once

#include <vector>

#include "comm/links.h"

namespace sfi {

// Of one layer's traffic in a slow step: the queries out, and the partial results back.
struct LinkSpeed {
  int64_t block_bytes;  // on each rank
  double ring_seconds, direct_seconds;
};

// Every rank calls it. The times are this rank's medians.
std::vector<LinkSpeed> time_links(Device& device, Communicator& communicator);

// Of one of the two reductions in each layer.
struct ReductionSpeed {
  int64_t bytes;
  double seconds;
};

std::vector<ReductionSpeed> time_reductions(Device& device, Group& group);

}  // namespace sfi
