#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "coordinator/engine/pool_size.h"

namespace sfi {

// The pages that are reserved for one sequence.
struct Reservation {
  int32_t first_owner = 0;  // the pages go round-robin from here
  int64_t num_pages = 0;
  int32_t decoding_rank = 0;
  int64_t num_working_pages = 0;
  int64_t num_written_pages = 0;  // device pages on every rank, for the KV being written
  // Pages of a shared prefix that other reservations count. Set it before each `add` or `remove`.
  int64_t num_held_by_others = 0;
  bool stays_in_device = false;  // all pages need device memory, not only those being written
  int64_t num_state_pages = 0;
  int64_t num_summary_pages = 0;  // device pages on every rank

  int64_t num_decoding_pages() const { return num_working_pages + num_state_pages; }
};

// Counts what is reserved in each rank's pool.
class PageLedger {
 public:
  // Each run of `num_sharers` ranks is one group, whose fast steps they take together.
  explicit PageLedger(const PoolSize& pools, int num_sharers = 1)
      : num_sharers_(num_sharers),
        pool_pages_(pools.pages),
        device_pages_(pools.device_pages()),
        reserved_(pools.num_ranks),
        reserved_in_device_(pools.num_ranks),
        num_decoding_(pools.num_ranks) {}

  // Call this when the host or disk tier has grown or shrunk.
  void set_pool_pages(int64_t num_pages) { pool_pages_ = num_pages; }
  bool is_overfull() const { return std::ranges::max(reserved_) > pool_pages_; }
  // Unreserved device pages on the rank that has the fewest.
  int64_t spare_device_pages() const {
    return device_pages_ - std::ranges::max(reserved_in_device_);
  }

  // Chooses ranks for a sequence. Its pages start at `first_owner` if it has a cached prefix, and
  // else at the emptiest rank. It decodes on the least loaded rank with room. Empty if it does not
  // fit now. `sketch_pages` has what its sketch would add on each rank.
  std::optional<Reservation> place(Reservation wanted, std::optional<int32_t> first_owner,
                                   std::span<const int64_t> sketch_pages) const;
  void add(const Reservation& reservation) { count(reservation, 1); }
  void remove(const Reservation& reservation) { count(reservation, -1); }
  // Sequences may share a sketch's pages, so those are in no reservation.
  void count_sketch_pages(int rank, int64_t change) {
    reserved_[rank] += change;
    reserved_in_device_[rank] += change;
  }
  // For a reservation that was added, and that does not stay in device memory.
  void grow_written(Reservation& reservation, int64_t change) {
    reservation.num_written_pages += change;
    for (int64_t& count : reserved_in_device_) count += change;
  }
  // Grows a reservation that was added to at least `num_pages`. Returns false if there is no room.
  bool try_grow(Reservation& reservation, int64_t num_pages);

  // The number of sequences that each rank decodes.
  const std::vector<int64_t>& num_decoding() const { return num_decoding_; }

 private:
  int num_ranks() const { return static_cast<int>(reserved_.size()); }
  // The sequences that its group decodes, and then its own.
  std::pair<int64_t, int64_t> load_of(int rank) const;
  int64_t pages_on(int rank, const Reservation& reservation) const;
  int64_t device_pages_on(int rank, const Reservation& reservation) const;
  void count(const Reservation& reservation, int64_t sign);

  int num_sharers_;
  int64_t pool_pages_, device_pages_;
  std::vector<int64_t> reserved_, reserved_in_device_;
  std::vector<int64_t> num_decoding_;
};

}  // namespace sfi
