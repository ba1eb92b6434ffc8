#pragma once

#include "comm/links.h"
#include "worker/decoding/grammar_shelf.h"
#include "worker/fast_step.h"
#include "worker/slow/slow_step.h"
#include "worker/state/saved_states.h"

namespace sfi {

// The objects that a Worker uses. They must outlive it.
struct WorkerParts {
  Device& device;
  ControlChannel& control;
  Links& links;
  const ModelConfig& config;  // this and the weights are the rank's share
  const HostWeights& weights;
  const Vocabulary& vocabulary;
  StoreSettings store;
  WorkerPlugin* plugin = nullptr;
};

// Carries out rank 0's plans on one rank.
class Worker {
 public:
  explicit Worker(const WorkerParts& parts);

  // Returns after the last plan.
  void run();

 private:
  Report run_round(const Plan& plan);
  void let_go(const Plan& plan);
  void release(SequenceId id);
  void set_working_pages(Sequence& sequence, int32_t count);
  void run_chores(const Plan& plan, Report& report);
  void take_in(const Plan& plan);
  void add_page(const NewPage& added);
  // The pages on this rank that hold any of the sequence's positions [first, end).
  std::vector<Page> own_pages(SequenceId id, int32_t first, int32_t end) const;
  void place_pages(const Plan& plan);
  int64_t count_pairs(const Plan& plan) const;
  void run_slow_step(const Plan& plan, Report& report);
  void run_fast_steps(double seconds, Report& report);

  Device& device_;
  ControlChannel& control_;
  Group& group_;
  const int rank_;  // in the ring, as plans count ranks
  const Vocabulary& vocabulary_;
  WorkerPlugin* plugin_;
  const SendToCoordinator send_;
  // For what all the ranks with this ring index know alike. Only the first of them sends it.
  const SendToCoordinator send_once_;
  Forward forward_;
  PageStore store_;
  std::vector<StoredPage> stored_;  // the pages found on disk, until the first report takes them
  Timeline timeline_;
  SlowStep slow_step_;
  FastStep fast_step_;
  SavedStates states_;
  // Of sequences that have ended. Freeing one would make a GPU wait, and record its graphs again.
  std::vector<SupportTables> spare_tables_;
  SketchPages sketch_pages_{store_};
  GrammarShelf grammars_{vocabulary_};
  Sequences sequences_;
};

}  // namespace sfi
