#pragma once

#include <optional>
#include <vector>

#include "coordinator/engine/chunk_sizes.h"
#include "coordinator/engine/page_directory.h"
#include "model/split.h"

namespace sfi {

struct SchedulerSettings {
  int num_ranks = 1;  // in a ring
  Split split;
  int64_t pool_pages = 0;            // on each rank, in all tiers
  int64_t cold_pages = 0;            // the part of `pool_pages` outside device memory
  int64_t memory_pages = INT32_MAX;  // in the tiers above the disk
  HeadShape heads;                   // for the size of evidence
  SketchPlaces sketches;
  StateLayout state;
  bool has_support = true;  // false if no layer has full attention
  ModelCost cost;
  // If set, plans use these speeds and ignore measured times, so that a run repeats exactly.
  std::optional<DeviceLimits> fixed_speeds;
  int64_t max_running = 64;
  double latency_target = 0.5;   // seconds that a slow step, or a run of fast steps, should take
  int64_t max_chunk_rows = 512;  // for all prefills of one step together
  int64_t allowance = 512;       // tokens of answer that an admission reserves
  int64_t streamed_chunk_factor = 1;  // multiplies `max_chunk_rows` while streaming
  // A slow step accepts refreshes while one layer of their evidence (logits) fits in this.
  int64_t max_evidence_bytes = 64 * kMiB;
  // A prompt's tail shrinks, to no fewer than two rows, until a layer of its evidence fits in this.
  int64_t max_tail_evidence_bytes = kGiB;
  int64_t max_checked_drafts = 256;       // in one slow step, since each takes a row of logits
  double page_retention = 7 * 24 * 3600;  // seconds after a page's last use

  int64_t retention_nanoseconds() const { return static_cast<int64_t>(page_retention * 1e9); }
  PoolSize pools() const { return {num_ranks, pool_pages, cold_pages, state}; }
  // A sequence whose KV must stay off an existing disk tier is limited to device memory.
  bool keeps_in_device(const SequenceRequest& request) const {
    return request.stays_in_memory && memory_pages < pool_pages;
  }
  int64_t summary_pages(const SequenceRequest& request) const {
    return pools().summary_pages(request.sparse_rows.end());
  }
  // What the request could use, beside its summaries.
  PoolSize pools_for(const SequenceRequest& request) const {
    const int64_t pages = pool_pages - summary_pages(request);
    return keeps_in_device(request) ? PoolSize{num_ranks, pages - cold_pages, 0, state}
                                    : PoolSize{num_ranks, pages, cold_pages, state};
  }
  // Sets the request's `sparse_rows`, if it asks for them and there is room for their summaries.
  void fit_sparse_rows(SequenceRequest& request) const;
  // Chooses exact mode's `budget`, unless the request has its own.
  void raise_budget(SequenceRequest& request) const;
  // Sizes the request's sketch, or sets its `recall` to 0 if it needs none or has no room for one.
  void fit_sketch(SequenceRequest& request) const;
  // Whether `batch` such sequences, which share `num_shared` tokens, run at once with their
  // sketches.
  bool fits_sketches(const SfiOptions& options, int64_t length, int64_t batch = 1,
                     int64_t num_shared = 0) const;
  int64_t sketch_pages(const SequenceRequest& request) const {
    return sketches.num_pool_pages(request.most_sketched);
  }
};

// A sequence that cannot go on.
struct Failure {
  SequenceId sequence = 0;
  // The pages needed on each rank, if the pools shrank too far. Empty if its pages keep being lost.
  std::optional<int64_t> pages_needed;
};

// Decides which sequences run, where their pages go, and which rows each slow step has. It handles
// only ids and counts, never tensors.
//
// A sequence that outgrows its reservation takes free pages, or waits for some. If all running
// sequences are waiting, one is evicted, and later recomputed from its prompt and its tokens.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerSettings& settings);

  // Fills the prefix cache with the pages found on disk. Call it before adding any sequence.
  void add_stored(std::vector<StoredPage> pages) { pages_.add_stored(std::move(pages)); }

  // Queues a sequence. `id` must be the highest so far, the prompt must not be empty, `max_tokens`
  // must be positive, and the two together must fit the pools.
  void add(SequenceId id, SequenceRequest request);
  // Removes a sequence that has finished or been cancelled. Call it between rounds.
  AnswerPages remove(SequenceId id);
  void store_answer(const AnswerPages& answer) { pages_.note_use(answer.names, answer.use); }

  // Plans the next round, or returns nothing if there is no work.
  std::optional<Plan> next_plan();
  // Plans a round with no slow step, which only releases sequences and updates pages.
  Plan bare_plan();
  // Call once all ranks have reported their lost pages for `plan`. Returns, in ascending order, the
  // sequences that used those pages. They are queued again, and their tokens of this round are
  // void.
  std::vector<SequenceId> lose(const LostPages& pages, const Plan& plan);
  // Records a token or a draft. Returns true for a token that the client has not had yet.
  bool record(const GeneratedToken& token);
  // Teaches the cost model how long the last plan took.
  void record_times(double slow_step_seconds, double round_seconds, const ColdReads& reads = {});
  // Call it before `record_times`, after a sparse step.
  void record_blocks(const Plan& plan, const BlockCounts& counts);
  void record_fast_time(double seconds_per_row) {
    if (!settings_.fixed_speeds) cost_.observe_fast(seconds_per_row);
  }
  // Call after each round with the smallest capacity of any rank. Returns the sequences that can no
  // longer run, which the caller must remove.
  std::vector<Failure> resize_pools(int64_t num_pages);

  // Returns the number of pages erased.
  int64_t erase_idle_pages(const Erasure& erasure) { return pages_.erase_idle(erasure); }

  // Prompt tokens that the plans so far have covered.
  int64_t prefilled_tokens(SequenceId id) const;
  int64_t cached_tokens(SequenceId id) const;
  int64_t sparse_tokens(SequenceId id) const { return running_.at(id).request.sparse_rows.count; }
  // Whether the drafts that the sequence's slow step checks were made without fast steps.
  bool has_copied_drafts(SequenceId id) const { return running_.at(id).drafts_are_copied; }
  // Whether it is making its tokens again after an eviction.
  bool is_replaying(SequenceId id) const {
    const SequenceState& state = running_.at(id);
    return state.num_steps < std::ssize(state.generated);
  }
  // The estimated time until the answer ends, assuming a few more paragraphs. Empty while queued.
  std::optional<double> seconds_left(SequenceId id) const;

  int64_t num_waiting() const { return std::ssize(waiting_); }
  int64_t num_idle_pages() const { return pages_.prefixes().num_idle(); }
  int64_t num_evictions() const { return num_evictions_; }

  const std::vector<int64_t>& num_decoding() const { return ledger_.num_decoding(); }

 private:
  class Shares;
  class StepBuilder;

  int64_t reserved_length(const SequenceState& state) const;
  int64_t pages_needed(const SequenceState& state) const;
  // This is true of every sequence, unless the pools have shrunk since it was queued.
  bool fits_alone(const SequenceState& state) const { return pages_needed(state) <= pools_.pages; }
  std::optional<Reservation> place(const SequenceState& state, const PageLedger& ledger) const;
  bool fits_without_those_after(SequenceId id, const SequenceState& state) const;
  bool has_long_place() const;
  bool has_place_for(const SequenceState& state) const;
  // These four are in fair_shares.cpp.
  std::optional<SequenceId> find_overserved(SequenceId id, const Shares& shares) const;
  std::vector<SequenceId> choose_victims(SequenceId id, const Plan& plan) const;
  void share_places(Plan& plan);
  std::optional<SequenceId> find_next_long() const;
  void admit_waiting(Plan& plan);
  void admit(SequenceId id, SequenceState& state, const Reservation& reservation, Plan& plan);

  bool grow_reservations();
  void release(SequenceId id, SequenceState& state);
  void restart(SequenceStates::iterator running);
  bool streams() const;
  double prefill_seconds(const SequenceState& state) const;
  void build_step(Plan& plan);
  void name_sparse_pages(SequenceRequest& request);  // in sparse_prefills.cpp
  // These are in lone_chunks.cpp.
  bool is_anyone_decoding() const;
  bool goes_alone(const SequenceState& state, bool others_decode) const;
  static double attention_share(const SequenceState& state, int64_t position);
  int64_t most_chunk_rows() const;
  int64_t lone_chunk_rows(const SequenceState& state) const;
  Range next_layers(const SequenceState& state, int64_t num_rows) const;
  void pause_chunk(SequenceState& state, int64_t num_rows, int32_t next_layer);
  void end_pause(SequenceState& state);
  // These three are in drafting.cpp.
  DraftCosts draft_costs(const SequenceState& state) const;
  void settle_drafts(SequenceState& state) const;
  void plan_drafts(Plan& plan);
  // These three are in states.cpp.
  bool catch_up(SequenceId id, SequenceState& state, Plan& plan);
  int64_t next_save(const SequenceState& state) const;
  void save_states(Plan& plan);
  // These three are in sketches.cpp.
  std::vector<std::span<const int64_t>> find_shared_sketches(const SequenceState& state) const;
  void hold_sketch(SequenceState& state);
  void release_sketch(const SequenceState& state);

  const SchedulerSettings settings_;
  PoolSize pools_;  // their current size, which may be below the settings'
  PageLedger ledger_;
  PageDirectory pages_;
  StepCost cost_;
  SequenceStates waiting_;
  SequenceStates running_;
  std::vector<SequenceId> released_;
  std::map<Tenant, int64_t> last_long_plan_;  // the last plan to admit a long sequence

  std::map<int64_t, int32_t> sketch_holders_;  // by the id of a sketch's page

  int64_t next_plan_ = 0;
  int64_t next_sketch_page_ = 0;
  int64_t num_evictions_ = 0;

  std::optional<Work> last_work_;  // if the last plan had a slow step
  Checking last_checking_;         // if that step only decoded
  bool last_had_chunks_ = false;
  bool last_was_alone_ = false;
  int64_t num_steps_alone_ = 0;
  double last_slow_step_seconds_ = 0;
  double rounds_over_steps_ = 1;  // recent round time over slow step time, while prefilling
};

}  // namespace sfi
