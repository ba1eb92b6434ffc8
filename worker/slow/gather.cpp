#include "worker/slow/gather.h"

#include <algorithm>
#include <numeric>

namespace sfi {

// One call of `refresh`. Each refresh has a count of rows for each route and list. The counts lie
// in two parts: [route][refreshes that this rank decodes][list], and then what the other ranks
// need from this one, [decoding rank][its refreshes][list].
class Gather::Round {
 public:
  Round(Gather& gather, std::span<const Refresh> refreshes, const Range& layers)
      : gather_(gather), lists_(layers.times(gather.layout_.num_kv_heads)), by_rank_(num_ranks_) {
    std::vector<PagePlace> pages;
    for (const Refresh& refresh : refreshes) {
      const Sequence& sequence = *refresh.sequence;
      const int32_t length = refresh.span->support_length();
      const Candidates candidates(sequence.options(), length);
      const Part part{refresh,
                      candidates,
                      {length - candidates.count() + candidates.num_kept, length,
                       refresh.span->end_position() - length},
                      {std::ssize(pages), ceil_div(refresh.span->end_position(), kPageTokens)}};
      for (int64_t i = 0; i < part.pages.count; ++i) {
        const int owner = sequence.table.pages()[i].owner;
        pages.push_back(
            {owner == rank_ ? gather.mover_.place_of(sequence.page_offsets[i]) : 0, owner});
        moves_.may_be_cold |= pages.back().offset < 0;
      }
      by_rank_[sequence.decoding_rank()].push_back(part);
    }
    gather.pages_.assign(pages);
    for (const Part& part : own()) sources_.add(lists_.count * part.slots.total());
    for (int route = 0; route <= num_ranks_; ++route) own_counts_.add(counts_stride());
    for (int peer = 0; peer < num_ranks_; ++peer) {
      asked_counts_.add_at(std::max(own_counts_.total(), asked_counts_.total()),
                           peer == rank_ ? 0 : std::ssize(by_rank_[peer]) * lists_.count);
    }
  }

  void run() {
    gather_.sources_.resize(sources_.total());
    const DeviceSpan<int32_t> counts = gather_.counts_.resize(asked_counts_.total());
    for (int index = 0; index < std::ssize(own()); ++index) place(index);
    exchange(counts, own_counts_, asked_counts_);
    counts_ = download(gather_.device_, counts);

    for (int route = 0; route <= num_ranks_; ++route)
      moves_.incoming.add(sum(own_counts_.starts[route], own_counts_.size(route)));
    for (int peer = 0; peer < num_ranks_; ++peer) {
      moves_.outgoing.add_at(std::max(moves_.incoming.total(), moves_.outgoing.total()),
                             sum(asked_counts_.starts[peer], asked_counts_.size(peer)));
    }
    moves_.table = gather_.moves_.resize(moves_.outgoing.total());
    const DeviceSpan<RowName> names =
        gather_.names_.resize(num_ranks_ > 1 ? moves_.table.size() : 0);
    list_own_moves();
    exchange(names, moves_.incoming, moves_.outgoing);
    for (int peer = 0; peer < num_ranks_; ++peer) {
      if (peer != rank_) locate_rows_for(peer);
    }
    gather_.mover_.run(moves_);
  }

 private:
  struct Part : Refresh {
    Candidates candidates;
    SlotCounts slots;  // after the refresh
    Range pages;       // in `pages_`
  };

  const std::vector<Part>& own() const { return by_rank_[rank_]; }
  int64_t counts_stride() const { return std::ssize(own()) * lists_.count; }
  DeviceSpan<const PagePlace> pages_of(const Part& part) const {
    return gather_.pages_.span().subspan(part.pages.first, part.pages.count);
  }
  int64_t sum(int64_t first, int64_t count) const {
    return std::accumulate(counts_.begin() + first, counts_.begin() + first + count, int64_t{0});
  }

  // Sends each peer its block of `sent`, and receives its block of `received`.
  template <typename T>
  void exchange(DeviceSpan<T> buffer, const Blocks& sent, const Blocks& received) const {
    const auto transfers = [&](const Blocks& blocks) {
      std::vector<Transfer> all;
      for (int peer = 0; peer < num_ranks_; ++peer) {
        if (peer != rank_ && blocks.size(peer) > 0)
          all.push_back({peer, blocks.of(buffer, peer).template as<std::byte>()});
      }
      return all;
    };
    gather_.communicator_.exchange(transfers(sent), transfers(received));
  }

  void place(int index) const {
    const Part& part = own()[index];
    Sequence& sequence = *part.sequence;
    const int64_t capacity = std::ssize(sequence.working_page_offsets) * kPageTokens;
    expect(part.slots.total() <= capacity, "a working set with room for its support");
    gather_.device_.place_support(
        {.num_lists = static_cast<int32_t>(lists_.count),
         .num_ranks = num_ranks_,
         .before = sequence.working_set.slots(),
         .after = part.slots,
         .num_sink = part.candidates.first,
         .num_kept = part.candidates.num_kept,
         .selection = part.selection,
         .pages = pages_of(part),
         .positions = sequence.support.value()
                          .positions.resize(gather_.layout_.num_lists() * capacity)
                          .subspan(lists_.first * capacity, lists_.count * capacity),
         .sources = sources_.of(gather_.sources_.span(), index),
         .counts = gather_.counts_.span().subspan(index * lists_.count),
         .counts_stride = counts_stride()});
    if (lists_.end() == gather_.layout_.num_lists()) sequence.working_set = WorkingSet(part.slots);
  }

  void list_own_moves() const {
    std::vector<int32_t> starts(own_counts_.total());
    for (int route = 0; route <= num_ranks_; ++route) {
      const auto first = counts_.begin() + own_counts_.starts[route];
      std::exclusive_scan(first, first + counts_stride(),
                          starts.begin() + own_counts_.starts[route], 0);
    }
    const DeviceSpan<const int32_t> list_starts = gather_.counts_.assign(starts);
    gather_.route_starts_.assign(moves_.incoming.starts);
    for (int index = 0; const Part& part : own()) {
      gather_.device_.list_moves(
          {.offsets = gather_.mover_.offsets(pages_of(part)),
           .first_list = static_cast<int32_t>(lists_.first),
           .num_lists = static_cast<int32_t>(lists_.count),
           .rank = rank_,
           .num_ranks = num_ranks_,
           .sources = sources_.of(gather_.sources_.span(), index),
           .working_pages = gather_.working_pages_.assign(part.sequence->working_page_offsets),
           .route_starts = gather_.route_starts_.span(),
           .list_starts = list_starts.subspan(index * lists_.count),
           .starts_stride = counts_stride(),
           .moves = gather_.moves_.span(),
           .names = gather_.names_.span()});
      for (int peer = 0; peer < num_ranks_; ++peer) {
        if (peer == rank_) continue;
        const int64_t num_rows = sum(own_counts_.starts[peer] + index * lists_.count, lists_.count);
        part.traffic->gather_bytes +=
            lists_.count * int64_t{sizeof(int32_t)} + num_rows * int64_t{sizeof(RowName)};
      }
      ++index;
    }
  }

  void locate_rows_for(int peer) const {
    int64_t first_count = asked_counts_.starts[peer];
    int64_t done = 0;
    for (const Part& part : by_rank_[peer]) {
      const int64_t num_rows = sum(first_count, lists_.count);
      gather_.device_.locate_rows(
          {gather_.mover_.offsets(pages_of(part)), done,
           moves_.outgoing.of(gather_.names_.span(), peer).subspan(done, num_rows),
           moves_.outgoing.of(gather_.moves_.span(), peer).subspan(done, num_rows)});
      part.traffic->gather_bytes += num_rows * gather_.mover_.row_bytes();
      first_count += lists_.count;
      done += num_rows;
    }
  }

  Gather& gather_;
  const int rank_ = gather_.communicator_.rank();
  const int num_ranks_ = gather_.communicator_.size();
  const Range lists_;
  std::vector<std::vector<Part>> by_rank_;  // by decoding rank
  Blocks sources_;                          // by own refresh
  Blocks own_counts_, asked_counts_;        // by route, and by decoding rank
  std::vector<int32_t> counts_;
  RowMoves moves_;
};

void Gather::refresh(std::span<const Refresh> refreshes, const Range& layers) {
  while (!refreshes.empty()) {
    size_t count = 0;
    for (int64_t num_rows = 0; count < refreshes.size() && num_rows < rows_at_once_; ++count) {
      const Refresh& next = refreshes[count];
      num_rows += layers.count * layout_.num_kv_heads *
                  std::min<int64_t>(next.span->end_position(),
                                    next.sequence->options().working_set_tokens());
    }
    Round(*this, refreshes.first(count), layers).run();
    refreshes = refreshes.subspan(count);
  }
}

Traffic Gather::store(const Sequence& sequence, int32_t first, int32_t end) {
  const int rank = communicator_.rank();
  const int num_ranks = communicator_.size();
  const int decoding_rank = sequence.decoding_rank();
  std::vector<std::vector<KvMove>> incoming(num_ranks + 1), outgoing(num_ranks);
  for (int32_t position = first; position < end; ++position) {
    const size_t page = sequence.table.find(position, position / kPageTokens);
    const int owner = sequence.table.pages()[page].owner;
    if (rank != decoding_rank && rank != owner) continue;
    std::vector<KvMove>& moves = rank == owner ? incoming[decoding_rank] : outgoing[owner];
    const int32_t slot = sequence.working_set.appended_slot(position);
    for (int64_t list = 0; list < layout_.num_lists(); ++list) {
      const int64_t packed = mover_.offsets().in_buffer(std::ssize(moves));
      moves.push_back({rank == decoding_rank ? sequence.working_row(layout_, list, slot) : packed,
                       rank == owner ? sequence.page_row(layout_, page, list, position) : packed});
    }
  }
  std::vector<KvMove> table;
  const auto append = [&](const std::vector<std::vector<KvMove>>& parts) {
    Blocks blocks;
    for (const std::vector<KvMove>& part : parts) {
      blocks.add_at(std::ssize(table), std::ssize(part));
      table.insert(table.end(), part.begin(), part.end());
    }
    return blocks;
  };
  RowMoves moves{.incoming = append(incoming), .outgoing = append(outgoing)};
  moves.table = moves_.assign(table);
  const Traffic before = communicator_.traffic();
  mover_.run(moves);
  return communicator_.traffic() - before;
}

}  // namespace sfi
