#pragma once

#include <functional>
#include <memory>

#include "model/int8_weights.h"
#include "model/split.h"
#include "model/weights.h"

namespace sfi {

// The weights that one rank runs: its share of the stored ones, in the type that was asked for.
//
// Matrices that are cut, quantised, interleaved or in FP8 are copied, and so are norms that need
// one added. FP8 and MXFP4 stay so under any option. A cut matrix is not left in the checkpoint's
// mapping, where the system would load its neighbours with it. The other tensors refer to the
// stored ones.
class OwnWeights {
 public:
  struct Options {
    Share share;
    WeightType type = WeightType::stored;
    int num_threads = 1;
    // Called after each copy, so that the stored bytes need not stay in memory.
    std::function<void()> after_reading = [] {};
  };

  OwnWeights(const HostWeights& stored, const Options& options);

  const HostWeights& weights() const { return weights_; }
  // Frees the copies, once a device has its own. Only the tensors' sizes may be used afterwards.
  void let_go() { memory_.reset(); }

 private:
  HostWeights weights_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace sfi
