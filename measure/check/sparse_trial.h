#pragma once

#include <vector>

#include "kernels/device.h"

namespace sfi {

// Runs a sparse prefill's kernels on one rank's random pages, since a prompt that reaches them is
// long. Returns the candidates' scores, and the rows' partial results. The choice is made from
// random scores, so that rounding cannot change it.
std::vector<float> try_sparse_kernels(Device& device, const HeadShape& heads,
                                      const BlockPlaces& places, float threshold);

}  // namespace sfi
