#pragma once

#include "comm/control_channel.h"
#include "worker/fast_step.h"
#include "worker/slow_step.h"
#include "worker/synthetic.h"

namespace sfi {

// What a rank works with. All of it outlives the worker.
struct WorkerParts {
  Device& device;
  ControlChannel& control;
  Communicator& communicator;
  const ModelConfig& config;
  const HostWeights& weights;
  const Vocabulary& vocabulary;
  StoreSettings store;
  HostThreads threads;
};

// Carries out rank 0's plans on one rank.
class Worker {
 public:
  explicit Worker(const WorkerParts& parts);

  // Returns after the last plan.
  void run();

 private:
  void let_go(const Plan& plan, Report& report);
  void release(SequenceId id);
  void measure(const Plan& plan, Report& report);
  void take_in(const Plan& plan);
  void add_page(const NewPage& added);
  // This rank's, of those that hold positions [first, end).
  std::vector<Page> own_pages(SequenceId id, int32_t first, int32_t end) const;
  void place_pages(const Plan& plan);
  int64_t count_pairs(const Plan& plan) const;
  void run_slow_step(const Plan& plan, Report& report);
  void run_fast_steps(double seconds, Report& report);
  void tell_coordinator(const WorkerMessage& message);

  Device& device_;
  ControlChannel& control_;
  const Vocabulary& vocabulary_;
  HostThreads threads_;
  Forward forward_;
  PageStore store_;
  std::vector<StoredPage> stored_;  // until the first report
  Timeline timeline_;
  SlowStep slow_step_;
  FastStep fast_step_;
  SyntheticPages synthetic_{device_, forward_.config().heads};
  SpareSelections spare_selections_{device_};
  Sequences sequences_;
};

}  // namespace sfi
