#include "worker/slow/gather.h"

#include <algorithm>

#include "worker/slow/step_tables.h"

namespace sfi {

Gather::Gather(Device& device, Communicator& communicator, const PagePool& pool, PageStream& stream,
               int64_t staging_bytes)
    : device_(device), communicator_(communicator), pool_(pool), stream_(stream) {
  const int64_t num_peers = std::max(communicator.size() - 1, 1);
  rows_per_buffer_ = std::max<int64_t>(staging_bytes / row_bytes() / num_peers, 1);
}

int64_t Gather::row_bytes() const { return 2 * pool_.layout().row_size * int64_t{sizeof(Bf16)}; }

Traffic Gather::store(const Sequence& sequence, int32_t first, int32_t end) {
  const PageLayout& layout = pool_.layout();
  const int rank = communicator_.rank();
  const bool decodes = rank == sequence.decoding_rank();
  size_t page = 0;
  for (int32_t position = first; position < end; ++position) {
    page = sequence.table.find(position, page);
    const int owner = sequence.table.pages()[page].owner;
    if (!decodes && owner != rank) continue;
    for (int64_t list = 0; list < layout.num_lists(); ++list) {
      const int64_t to = sequence.page_row(layout, page, list, position);
      if (!decodes) {
        noted_.incoming[sequence.decoding_rank()].push_back(to);
        continue;
      }
      const int64_t from =
          sequence.working_row(layout, list, sequence.working_set.appended_slot(position));
      if (owner == rank) {
        noted_.local.push_back({from, to});
      } else {
        noted_.outgoing[owner].push_back(from);
      }
    }
  }
  const Traffic before = communicator_.traffic();
  carry_out();
  return communicator_.traffic() - before;
}

int64_t Gather::source_of(const Sequence& sequence, size_t page, const RowName& row) {
  const PageLayout& layout = pool_.layout();
  const std::optional<int64_t> streamed = index_in_stream(sequence.page_offsets[page]);
  if (!streamed) return sequence.page_row(layout, page, row.list, row.position);
  noted_.cold.push_back({static_cast<int32_t>(*streamed),
                         static_cast<int32_t>(row.list % layout.num_kv_heads),
                         row.position - sequence.table.pages()[page].first_position});
  return offset_of_streamed(std::ssize(noted_.cold) - 1);
}

Traffic Gather::add_refresh(Sequence& sequence, const Span& span, const Range& layers,
                            std::span<const int32_t> selected) {
  const PageLayout& layout = pool_.layout();
  const int rank = communicator_.rank();
  size_t page = 0;
  if (rank != sequence.decoding_rank()) {
    const std::vector<RowName> rows = receive_request(sequence.decoding_rank());
    for (const RowName& row : rows) {
      page = sequence.table.find(row.position, page);
      noted_.outgoing[sequence.decoding_rank()].push_back(source_of(sequence, page, row));
    }
    return {.gather_bytes = std::ssize(rows) * row_bytes()};
  }

  const int32_t length = span.support_length();
  const Range lists = layers.times(layout.num_kv_heads);
  const std::vector<WorkingSet::Changes> all_changes =
      sequence.working_set.refresh(Candidates(sequence.options(), length), length,
                                   span.end_position() - length, lists, selected);
  std::vector<std::vector<RowName>> wanted(communicator_.size());
  for (auto list = static_cast<int32_t>(lists.first); list < lists.end(); ++list) {
    const WorkingSet::Changes& changes = all_changes[list - lists.first];
    for (const auto [from, to] : changes.relocations) {
      noted_.relocations.push_back(
          {sequence.working_row(layout, list, from), sequence.working_row(layout, list, to)});
    }
    for (const auto [position, slot] : changes.missing) {
      page = sequence.table.find(position, page);
      const int owner = sequence.table.pages()[page].owner;
      const int64_t to = sequence.working_row(layout, list, slot);
      if (owner == rank) {
        noted_.local.push_back({source_of(sequence, page, {list, position}), to});
      } else {
        wanted[owner].push_back({list, position});
        noted_.incoming[owner].push_back(to);
      }
    }
  }
  const Traffic before = communicator_.traffic();
  ask_owners(wanted);
  return communicator_.traffic() - before;
}

void Gather::refresh_whole(Sequence& sequence, const Span& span,
                           DeviceSpan<const AttentionPage> pages,
                           DeviceSpan<const RankedCandidate> selection) {
  const PageLayout& layout = pool_.layout();
  const int32_t length = span.support_length();
  const Candidates candidates(sequence.options(), length);
  const int32_t first_slot = sequence.working_set.refresh_in_order(
      candidates, length, span.end_position() - length, span.keeps_selection);
  const int32_t num_slots = sequence.working_set.size() - first_slot;
  device_.list_support_moves({.row_size = layout.row_size,
                              .num_lists = static_cast<int32_t>(layout.num_lists()),
                              .first_slot = first_slot,
                              .num_slots = num_slots,
                              .num_sink = candidates.first,
                              .num_kept = candidates.num_kept,
                              .window_position = candidates.end,
                              .selection = selection,
                              .pages = pages,
                              .working_pages = working_pages_.assign(sequence.working_page_offsets),
                              .moves = moves_.resize(layout.num_lists() * num_slots)});
  device_.copy_kv({layout.row_size, pool_.layer(0), pool_.layer(0), moves_.span()});
}

// Tells each peer which rows to send: first how many, and then their lists and positions.
void Gather::ask_owners(const std::vector<std::vector<RowName>>& wanted) {
  if (communicator_.size() == 1) return;
  Blocks blocks;
  std::vector<int64_t> counts;
  std::vector<RowName> names;
  for (const std::vector<RowName>& of_peer : wanted) {
    blocks.add(std::ssize(of_peer));
    counts.push_back(std::ssize(of_peer));
    names.insert(names.end(), of_peer.begin(), of_peer.end());
  }
  counts_.assign(counts);
  names_.assign(names);
  std::vector<Transfer> count_messages;
  std::vector<Transfer> name_messages;
  for (int peer = 0; peer < communicator_.size(); ++peer) {
    if (peer == communicator_.rank()) continue;
    count_messages.push_back({peer, counts_.span().subspan(peer, 1).as<std::byte>()});
    name_messages.push_back({peer, blocks.of(names_.span(), peer).as<std::byte>()});
  }
  communicator_.exchange(count_messages, {});
  communicator_.exchange(name_messages, {});
}

std::vector<Gather::RowName> Gather::receive_request(int decoding_rank) {
  const Transfer count{decoding_rank, counts_.resize(1).as<std::byte>()};
  communicator_.exchange({}, {&count, 1});
  const Transfer names{decoding_rank,
                       names_.resize(download(device_, counts_.span())[0]).as<std::byte>()};
  communicator_.exchange({}, {&names, 1});
  return download(device_, names_.span());
}

void Gather::copy(const KvRows& from, const KvRows& to, const std::vector<KvMove>& moves) {
  if (!moves.empty()) device_.copy_kv({pool_.layout().row_size, from, to, moves_.assign(moves)});
}

void Gather::copy_from_pages(const KvRows& to, const std::vector<KvMove>& moves) {
  if (!fetched_) {
    copy(pool_.layer(0), to, moves);
    return;
  }
  std::vector<KvMove> warm;
  std::vector<KvMove> cold;
  for (const KvMove& move : moves) {
    if (const std::optional<int64_t> index = index_in_stream(move.from)) {
      cold.push_back({*index * fetched_->head_stride, move.to});
    } else {
      warm.push_back(move);
    }
  }
  copy(pool_.layer(0), to, warm);
  copy(*fetched_, to, cold);
}

// Exchanges one buffer of rows with each peer, and runs `meanwhile` during the transfer. Returns
// false if no rows were left to exchange.
bool Gather::exchange_buffer(const Copies& copies, int64_t first_row,
                             const std::function<void()>& meanwhile) {
  const auto part = [&](const std::vector<int64_t>& rows) {
    const int64_t begin = std::min(first_row, std::ssize(rows));
    return std::span(rows).subspan(begin, std::min(rows_per_buffer_, std::ssize(rows) - begin));
  };
  int64_t num_rows = 0;
  for (int peer = 0; peer < communicator_.size(); ++peer) {
    num_rows += std::ssize(part(copies.outgoing[peer])) + std::ssize(part(copies.incoming[peer]));
  }
  if (num_rows == 0) return false;

  const int64_t row_size = pool_.layout().row_size;
  const KvRows staging = KvRows::packed(staging_.resize(num_rows * 2 * row_size), row_size);
  std::vector<KvMove> packing;
  std::vector<KvMove> unpacking;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  int64_t used = 0;
  const auto since = [&](int64_t start) {
    return staging.data.subspan(start, used - start).as<std::byte>();
  };
  for (int peer = 0; peer < communicator_.size(); ++peer) {
    const int64_t send_start = used;
    for (const int64_t row : part(copies.outgoing[peer])) {
      packing.push_back({row, std::exchange(used, used + staging.head_stride)});
    }
    if (used > send_start) sends.push_back({peer, since(send_start)});
    const int64_t receive_start = used;
    for (const int64_t row : part(copies.incoming[peer])) {
      unpacking.push_back({std::exchange(used, used + staging.head_stride), row});
    }
    if (used > receive_start) receives.push_back({peer, since(receive_start)});
  }
  copy_from_pages(staging, packing);
  const Aside exchanged = device_.run_aside([&] { communicator_.exchange(sends, receives); });
  meanwhile();
  device_.join(exchanged);
  copy(staging, pool_.layer(0), unpacking);
  return true;
}

void Gather::carry_out() {
  Copies copies = std::exchange(noted_, Copies(communicator_.size()));
  fetched_ = copies.cold.empty() ? std::nullopt : std::optional(stream_.fetch(copies.cold));
  copy(pool_.layer(0), pool_.layer(0), copies.relocations);
  const auto copy_local = [&] { copy_from_pages(pool_.layer(0), std::exchange(copies.local, {})); };
  for (int64_t first = 0; exchange_buffer(copies, first, copy_local);) first += rows_per_buffer_;
  copy_local();
}

}  // namespace sfi
