// This rank's share of the checkpoint, in each way that a run asks for it.
#pragma once

#include <map>

#include "comm/control_channel.h"
#include "comm/mesh.h"
#include "measure/storage.h"
#include "model/checkpoint.h"

namespace sfi {

// Every rank makes the same calls, and a failure on any is thrown on all.
class HeldModels {
 public:
  // The arguments must outlive it.
  HeldModels(ControlChannel& control, const Mesh& mesh, const Checkpoint& checkpoint,
             int num_threads)
      : control_(control), mesh_(mesh), checkpoint_(checkpoint), num_threads_(num_threads) {}

  HeldModel hold(const Storage& storage);
  // The kv_identity of this rank's share alone.
  Digest identify_share(const HeldModel& model);
  // What this rank's stored pages are named by.
  Digest identify_pages(const HeldModel& model);
  // Frees any copies of the weights, for a rank whose device has its own and that runs only once.
  void let_go();

 private:
  ControlChannel& control_;
  const Mesh& mesh_;
  const Checkpoint& checkpoint_;
  int num_threads_;
  const Share share_ = mesh_.share_of(control_.rank());
  std::map<WeightType, OwnWeights> weights_;
  std::map<std::pair<KvType, const HostWeights*>, Digest> identities_;
};

}  // namespace sfi
