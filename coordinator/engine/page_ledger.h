#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "coordinator/engine/pool_size.h"

namespace sfi {

// Room that is kept for one sequence.
struct Reservation {
  int32_t first_owner = 0;  // the pages go round-robin from here
  int64_t num_pages = 0;
  int32_t decoding_rank = 0;
  int64_t num_working_pages = 0;
  int64_t num_written_pages = 0;  // kept in the device memory of every rank
  // Leading pages that are counted for other sequences, as it is added or removed.
  int64_t num_held_by_others = 0;
  bool stays_in_device = false;  // all of its pages, and not only those being written
};

// Counts what is reserved in each rank's pool.
class PageLedger {
 public:
  explicit PageLedger(const PoolSize& pools)
      : pool_pages_(pools.pages),
        device_pages_(pools.device_pages()),
        reserved_(pools.num_ranks),
        reserved_in_device_(pools.num_ranks),
        num_decoding_(pools.num_ranks) {}

  // The cold tiers have grown or shrunk.
  void set_pool_pages(int64_t num_pages) { pool_pages_ = num_pages; }
  bool is_overfull() const { return std::ranges::max(reserved_) > pool_pages_; }
  // On the rank that has the fewest.
  int64_t spare_device_pages() const {
    return device_pages_ - std::ranges::max(reserved_in_device_);
  }

  // Where a sequence would go: it starts where its prefix does, else at the emptiest rank, and
  // decodes on the least loaded one that has room. Empty if it does not fit now.
  std::optional<Reservation> place(Reservation wanted, std::optional<int32_t> first_owner) const;
  void add(const Reservation& reservation) { count(reservation, 1); }
  void remove(const Reservation& reservation) { count(reservation, -1); }
  // Extends one that was added to at least `num_pages`, if there is room.
  bool try_grow(Reservation& reservation, int64_t num_pages);

  // Sequences, by rank.
  const std::vector<int64_t>& num_decoding() const { return num_decoding_; }

 private:
  int num_ranks() const { return static_cast<int>(reserved_.size()); }
  int64_t pages_on(int rank, const Reservation& reservation) const;
  int64_t device_pages_on(int rank, const Reservation& reservation) const;
  void count(const Reservation& reservation, int64_t sign);

  int64_t pool_pages_, device_pages_;
  std::vector<int64_t> reserved_, reserved_in_device_;
  std::vector<int64_t> num_decoding_;
};

}  // namespace sfi
