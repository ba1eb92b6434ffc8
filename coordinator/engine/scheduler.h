#pragma once

#include <optional>
#include <vector>

#include "coordinator/engine/chunk_sizes.h"
#include "coordinator/engine/page_directory.h"

namespace sfi {

struct SchedulerSettings {
  int num_ranks = 1;
  int64_t pool_pages = 0;            // on each rank, in all tiers
  int64_t cold_pages = 0;            // of those
  int64_t memory_pages = INT32_MAX;  // in the tiers above the disk
  HeadShape heads;                   // for the size of evidence
  ModelCost cost;
  // With these, plans follow predicted times alone and never measured ones, so a run repeats
  // exactly.
  std::optional<DeviceLimits> fixed_speeds;
  int64_t max_running = 64;
  double latency_target = 0.5;   // seconds that a slow step, or a run of fast steps, should take
  int64_t max_chunk_rows = 512;  // of all prefills in one step
  int64_t allowance = 512;       // tokens of answer that an admission reserves
  int64_t streamed_chunk_factor = 1;  // on `max_chunk_rows`, when pages are streamed
  // A slow step takes refreshes while one layer of their evidence fits in this.
  int64_t max_evidence_bytes = 64 * kMiB;
  // A prompt's tail has fewer rows, down to two, if one layer of its evidence would pass this.
  int64_t max_tail_evidence_bytes = kGiB;
  int64_t max_checked_drafts = 256;       // in one slow step, since each takes a row of logits
  double page_retention = 7 * 24 * 3600;  // seconds after a page's last use

  int64_t retention_nanoseconds() const { return static_cast<int64_t>(page_retention * 1e9); }
  PoolSize pools() const { return {num_ranks, pool_pages, cold_pages}; }
  // Only device memory is promised to a sequence whose KV must stay off a disk tier.
  bool keeps_in_device(const SequenceRequest& request) const {
    return request.stays_in_memory && memory_pages < pool_pages;
  }
  PoolSize pools_for(const SequenceRequest& request) const {
    return keeps_in_device(request) ? PoolSize{num_ranks, pool_pages - cold_pages} : pools();
  }
};

// A sequence that cannot go on.
struct Failure {
  SequenceId sequence = 0;
  // On each rank, if the pools have shrunk too far for it. If not, its pages keep being lost.
  std::optional<int64_t> pages_needed;
};

// Makes every decision: admission, placement and the rows of each slow step. It deals in ids and
// counts only.
//
// A sequence that outgrows its reservation takes free pages, or waits for some. If all that run are
// waiting, one is evicted, and later recomputed from its prompt and its tokens.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerSettings& settings);

  // Before the first sequence.
  void add_stored(std::vector<StoredPage> pages) { pages_.add_stored(std::move(pages)); }

  // The id is the highest yet. The prompt is not empty, `max_tokens` is positive, and together they
  // fit the settings' pools.
  void add(SequenceId id, SequenceRequest request);
  // For a sequence that has finished or is no longer wanted. Call it between rounds.
  void remove(SequenceId id);

  // Empty if there is nothing to do.
  std::optional<Plan> next_plan();
  // A round with no slow step.
  Plan bare_plan();
  // Once all ranks have said what they lost in the round of `plan`. Returns the sequences that
  // rested on those pages, in order. They start again, and their tokens of this round are void.
  std::vector<SequenceId> lose(const LostPages& pages, const Plan& plan);
  // Returns false for a token, or a draft of one, that was known already and has been replayed.
  bool record(const GeneratedToken& token);
  // Of the last plan.
  void record_times(double slow_step_seconds, double round_seconds, const ColdReads& reads = {});
  void record_fast_time(double seconds_per_row) {
    if (!settings_.fixed_speeds) cost_.observe_fast(seconds_per_row);
  }
  // After each round, with the least that any rank can hold now. The caller removes the sequences
  // that it returns.
  std::vector<Failure> resize_pools(int64_t num_pages);

  // Returns how many there were.
  int64_t erase_idle_pages(const Erasure& erasure) { return pages_.erase_idle(erasure); }

  // Prompt tokens that the plans so far have covered.
  int64_t prefilled_tokens(SequenceId id) const;
  int64_t cached_tokens(SequenceId id) const;
  // Until the answer ends, if it has at most a few paragraphs to go. Empty while it is queued.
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
  // All do, unless the pools have shrunk.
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
  int32_t choose_drafts(const SequenceState& state) const;
  void build_step(Plan& plan);

  const SchedulerSettings settings_;
  PoolSize pools_;  // as they are now
  PageLedger ledger_;
  PageDirectory pages_;
  StepCost cost_;
  SequenceStates waiting_;
  SequenceStates running_;
  std::vector<SequenceId> released_;
  std::map<Tenant, int64_t> last_long_plan_;  // that admitted a long sequence of theirs

  int64_t next_plan_ = 0;
  int64_t num_evictions_ = 0;

  std::optional<Work> last_work_;  // if the last plan had a slow step
  bool last_had_chunks_ = false;
  bool last_was_alone_ = false;
  int64_t num_steps_alone_ = 0;
  double last_slow_step_seconds_ = 0;
  double rounds_over_steps_ = 1;  // in time, lately, while prefilling
};

}  // namespace sfi
