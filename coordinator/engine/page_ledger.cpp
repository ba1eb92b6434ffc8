#include "coordinator/engine/page_ledger.h"

#include <algorithm>
#include <numeric>

#include "common/sizes.h"

namespace sfi {

std::pair<int64_t, int64_t> PageLedger::load_of(int rank) const {
  const auto first = num_decoding_.begin() + (rank - rank % num_sharers_);
  return {std::reduce(first, first + num_sharers_), num_decoding_[rank]};
}

int64_t PageLedger::pages_on(int rank, const Reservation& reservation) const {
  const int turn = (rank + num_ranks() - reservation.first_owner) % num_ranks();
  const auto among_first = [&](int64_t count) {
    return ceil_div(std::max<int64_t>(count - turn, 0), num_ranks());
  };
  return among_first(reservation.num_pages) - among_first(reservation.num_held_by_others) +
         reservation.num_summary_pages +
         (rank == reservation.decoding_rank ? reservation.num_decoding_pages() : 0);
}

int64_t PageLedger::device_pages_on(int rank, const Reservation& reservation) const {
  if (reservation.stays_in_device) return pages_on(rank, reservation);
  return reservation.num_written_pages + reservation.num_summary_pages +
         (rank == reservation.decoding_rank ? reservation.num_decoding_pages() : 0);
}

void PageLedger::count(const Reservation& reservation, int64_t sign) {
  for (int rank = 0; rank < num_ranks(); ++rank) {
    reserved_[rank] += sign * pages_on(rank, reservation);
    reserved_in_device_[rank] += sign * device_pages_on(rank, reservation);
  }
  num_decoding_[reservation.decoding_rank] += sign;
}

std::optional<Reservation> PageLedger::place(Reservation wanted, std::optional<int32_t> first_owner,
                                             std::span<const int64_t> sketch_pages) const {
  const auto emptiest =
      static_cast<int32_t>(std::ranges::min_element(reserved_) - reserved_.begin());
  wanted.first_owner = first_owner.value_or(emptiest);
  Reservation pages = wanted;
  pages.num_working_pages = pages.num_state_pages = 0;
  std::optional<int32_t> decoding_rank;
  for (int turn = 0; turn < num_ranks(); ++turn) {
    const int rank = (emptiest + turn) % num_ranks();
    const int64_t spare =
        std::min(pool_pages_ - reserved_[rank] - pages_on(rank, pages),
                 device_pages_ - reserved_in_device_[rank] - device_pages_on(rank, pages));
    if (spare < 0) return std::nullopt;
    if (spare >= wanted.num_decoding_pages() + sketch_pages[rank] &&
        (!decoding_rank || load_of(rank) < load_of(*decoding_rank))) {
      decoding_rank = rank;
    }
  }
  if (!decoding_rank) return std::nullopt;
  wanted.decoding_rank = *decoding_rank;
  return wanted;
}

bool PageLedger::try_grow(Reservation& reservation, int64_t num_pages) {
  if (num_pages <= reservation.num_pages) return true;
  Reservation grown = reservation;
  grown.num_pages = num_pages;
  for (int rank = 0; rank < num_ranks(); ++rank) {
    if (reserved_[rank] + pages_on(rank, grown) - pages_on(rank, reservation) > pool_pages_ ||
        reserved_in_device_[rank] + device_pages_on(rank, grown) -
                device_pages_on(rank, reservation) >
            device_pages_) {
      return false;
    }
  }
  remove(reservation);
  add(reservation = grown);
  return true;
}

}  // namespace sfi
