#pragma once

#include "worker/slow/paused_rows.h"
#include "worker/slow/state_layers.h"
#include "worker/slow/support_refresh.h"

namespace sfi {

// Runs a batch of rows with attention over their whole contexts, on all ranks together, and then
// refreshes the sequences' supports.
class SlowStep {
 public:
  // `send_once` is for what all the ranks with this ring index know alike.
  SlowStep(const StepParts& parts, SendToCoordinator send, SendToCoordinator send_once)
      : parts_(parts), send_(std::move(send)), send_once_(std::move(send_once)) {}

  // The pages that the step writes must be open. Sends rank 0 the lost pages, and then any scores,
  // tokens and support histograms. Writes the report's traffic and blocks.
  void run(const Plan& plan, Sequences& sequences, Report& report);

 private:
  void locate_pages(const Plan& plan, Sequences& sequences, const Range& paged_layers);
  void run_layers(StepLayout& layout, const Range& layers, bool streams);
  void run_layer(StepLayout& layout, int layer, DeviceSpan<float> evidence);
  void score_prompts(const StepLayout& layout);
  void sample(const StepLayout& layout);
  void send_histograms(const StepLayout& layout);

  StepParts parts_;
  SendToCoordinator send_, send_once_;
  PageStream stream_{parts_.store};
  RingAttention attention_{parts_, stream_};
  PausedRows paused_{parts_.device};
  StateLayers states_{parts_};
  SupportRefresh refresh_{parts_, stream_, attention_};
};

}  // namespace sfi
