#include "worker/slow/row_mover.h"

#include <algorithm>

#include "worker/slow/step_tables.h"

namespace sfi {

RowMover::RowMover(Device& device, Communicator& communicator, const PagePool& pool,
                   PageStream& stream, int64_t staging_bytes)
    : device_(device), communicator_(communicator), pool_(pool), stream_(stream) {
  const int64_t num_peers = std::max(communicator.size() - 1, 1);
  rows_per_buffer_ = std::max<int64_t>(staging_bytes / row_bytes() / num_peers, 1);
}

// The stream must be told which rows to fetch, so only this case needs the table on the host.
void RowMover::fetch_cold_rows(const RowMoves& moves) {
  const PageLayout& layout = pool_.layout();
  host_table_ = download(device_, moves.table);
  std::vector<ColdRow> rows;
  for (KvMove& move : host_table_) {
    if (move.from >= 0) continue;
    const int64_t page = (-1 - move.from) / layout.page_size();
    const int64_t within = move.from - place_of(offset_of_streamed(page));
    move.from = offset_of_streamed(std::ssize(rows) * 2 * layout.row_size);
    rows.push_back({static_cast<int32_t>(page),
                    static_cast<int32_t>(within % layout.layer_size() / layout.list_size()),
                    static_cast<int32_t>(within % layout.list_size() / layout.row_size)});
  }
  if (!rows.empty()) fetched_ = stream_.fetch(rows);
}

void RowMover::copy(const KvRows& from, const KvRows& to, DeviceSpan<const KvMove> moves) {
  if (!moves.empty()) device_.copy_kv({pool_.layout().row_size, from, to, moves});
}

void RowMover::copy_from_pages(const RowMoves& moves, int64_t first, int64_t count,
                               const KvRows& to) {
  if (!fetched_) {
    copy(pool_.layer(0), to, moves.table.subspan(first, count));
    return;
  }
  std::vector<KvMove> warm;
  std::vector<KvMove> cold;
  for (const KvMove& move : std::span(host_table_).subspan(first, count)) {
    if (const std::optional<int64_t> offset = index_in_stream(move.from)) {
      cold.push_back({*offset, move.to});
    } else {
      warm.push_back(move);
    }
  }
  copy(pool_.layer(0), to, uploaded_.assign(warm));
  copy(*fetched_, to, uploaded_.assign(cold));
}

// Exchanges one buffer of rows with each peer, and runs `meanwhile` during the transfer. Returns
// false if no rows were left to exchange.
bool RowMover::exchange_buffers(const RowMoves& moves, int64_t first_row,
                                const std::function<void()>& meanwhile) {
  const int num_ranks = communicator_.size();
  Blocks buffers;  // each rank's outgoing rows, and then each rank's incoming ones
  for (const Blocks* rows : {&moves.outgoing, &moves.incoming}) {
    for (int peer = 0; peer < num_ranks; ++peer) {
      const int64_t left = peer == communicator_.rank() ? 0 : rows->size(peer) - first_row;
      buffers.add(std::clamp<int64_t>(left, 0, rows_per_buffer_));
    }
  }
  if (buffers.total() == 0) return false;

  const int64_t row_size = pool_.layout().row_size;
  const Blocks words = buffers.times(2 * row_size);
  const DeviceSpan<Bf16> staging = staging_.resize(words.total());
  const auto packed = [&](int index) { return KvRows::packed(words.of(staging, index), row_size); };
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < num_ranks; ++peer) {
    if (buffers.size(peer) > 0) {
      copy_from_pages(moves, moves.outgoing.starts[peer] + first_row, buffers.size(peer),
                      packed(peer));
      sends.push_back({peer, packed(peer).data.as<std::byte>()});
    }
    if (buffers.size(num_ranks + peer) > 0)
      receives.push_back({peer, packed(num_ranks + peer).data.as<std::byte>()});
  }
  const Aside exchanged = device_.run_aside([&] { communicator_.exchange(sends, receives); });
  meanwhile();
  device_.join(exchanged);
  for (const Transfer& received : receives) {
    const int index = num_ranks + received.peer;
    copy(packed(index), pool_.layer(0),
         moves.incoming.of(moves.table, received.peer).subspan(first_row, buffers.size(index)));
  }
  return true;
}

// Moves within working sets come first, since other rows take the slots that they leave.
void RowMover::run(const RowMoves& moves) {
  const int rank = communicator_.rank();
  fetched_.reset();
  if (moves.may_be_cold) fetch_cold_rows(moves);
  copy(pool_.layer(0), pool_.layer(0), moves.incoming.of(moves.table, communicator_.size()));
  int64_t num_local = moves.incoming.size(rank);
  const auto copy_local = [&] {
    copy_from_pages(moves, moves.incoming.starts[rank], std::exchange(num_local, 0),
                    pool_.layer(0));
  };
  for (int64_t first = 0; exchange_buffers(moves, first, copy_local);) first += rows_per_buffer_;
  copy_local();
}

}  // namespace sfi
