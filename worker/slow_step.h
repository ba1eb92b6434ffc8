#pragma once

#include <functional>
#include <vector>

#include "worker/gather.h"
#include "worker/relay.h"
#include "worker/selection.h"
#include "worker/step_layout.h"
#include "worker/step_tables.h"

namespace sfi {

// A batch of rows attends to whole contexts, on all ranks at once, and the supports are refreshed.
class SlowStep {
 public:
  // In the order of their calls, but that observations come at any time.
  struct Events {
    // No page is read from a cold tier after this.
    std::function<void()> on_pages_read;
    // With the scores of rows that this rank owns.
    std::function<void(std::vector<PromptScore>)> on_scores;
    // On the decoding rank of a sequence that is observed.
    std::function<void(Observation)> on_observation;
    // On a sequence's decoding rank, with what its rows sampled, as soon as that is known.
    std::function<void(Sequence&, const Span&, std::span<const Sampled>)> on_sampled;
    // On the decoding rank of a sequence that has support bins, once it has a new selection.
    std::function<void(SupportShares)> on_support;
  };

  SlowStep(Device& device, Communicator& communicator, Forward& forward, PageStore& store,
           Timeline& timeline)
      : device_(device),
        communicator_(communicator),
        forward_(forward),
        store_(store),
        timeline_(timeline) {}

  // The pages that it writes are open. Returns what this rank sent for each span.
  std::vector<SequenceTraffic> run(const Plan& plan, Sequences& sequences, const Events& events);

 private:
  class Run;

  void locate_pages(const Plan& plan, Sequences& sequences, int num_layers);

  Device& device_;
  Communicator& communicator_;
  Forward& forward_;
  PageStore& store_;
  Timeline& timeline_;
  const PagePool& pool_ = store_.pool();
  PageStream stream_{store_};
  Relay relay_{device_, communicator_, timeline_};
  Selection selection_{device_, communicator_};
  Gather gather_{device_, communicator_, pool_, stream_};

  std::vector<StepTables> tables_;  // by part
  StepTables shared_tables_{device_};
  DeviceArray<int64_t> local_kv_offsets_{device_};
  DeviceArray<int64_t> travelling_kv_offsets_{device_};
  DeviceArray<KvMove> travelling_kv_moves_{device_};
  DeviceArray<float> gathered_{device_};
  DeviceArray<float> partials_{device_};
  DeviceArray<float> evidence_{device_};
  DeviceArray<RankedCandidate> selected_{device_};
};

}  // namespace sfi
