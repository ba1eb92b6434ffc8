// Holds the working set and the gather to a simple model: every row's bytes spell its own name.
#include "worker/slow/gather.h"

#include <numeric>
#include <set>

#include "tests/device/device_test.h"
#include "tests/support/cluster.h"

namespace sfi::test {
namespace {

constexpr int32_t kPages = 5;
constexpr int64_t kDim = 64;

class GatherRig {
 public:
  GatherRig(Job& job, const DeviceKind& kind, int64_t staging_bytes)
      : control_(job, Seconds(60)),
        device_(kind.make(1)),
        communicator_(*device_, control_, kind.open_tensors(job, *device_, control_)),
        gather_(*device_, communicator_, pool_, stream_, staging_bytes),
        sequence_(
            {.settings = {.options = {.mode = Mode::sfi, .sink = 3, .recent = 20, .budget = 250}},
             .decoding_rank = job.size() - 1}) {
    sequence_.support.emplace(*device_);
    for (int32_t i = 0; i < kPages + 2; ++i) {
      (i < kPages ? sequence_.page_offsets : sequence_.working_page_offsets)
          .push_back(store_.take_working_page());
      if (i < kPages) sequence_.table.append({i, i % job.size(), i * kPageTokens});
    }
  }

  // The step's own rows are written straight to their pages.
  void slow_step(int32_t num_rows, Random& random) {
    gather_.store(sequence_, stored_, length_);
    for (; num_rows > 0; --num_rows, ++length_) {
      const size_t page = sequence_.table.find(length_);
      if (sequence_.table.pages()[page].owner != control_.rank()) continue;
      for (int64_t list = 0; list < layout_.num_lists(); ++list) {
        write(sequence_.page_row(layout_, page, list, length_), list, length_);
      }
    }
    stored_ = length_;
    refresh(random);
  }

  void fast_step() {
    for (std::set<int32_t>& held : held_) held.insert(length_);
    if (decodes()) {
      const int32_t slot = sequence_.working_set.append();
      for (int64_t list = 0; list < layout_.num_lists(); ++list) {
        write(sequence_.working_row(layout_, list, slot), list, length_);
      }
    }
    ++length_;
  }

  int32_t length() const { return length_; }

 private:
  bool decodes() const { return control_.rank() == sequence_.decoding_rank(); }

  void write(int64_t offset, int64_t list, int32_t position) {
    const KvRows rows = pool_.layer(0);
    upload(*device_, std::vector(kDim, Bf16{static_cast<uint16_t>(position)}),
           rows.data.subspan(offset, kDim));
    upload(*device_, std::vector(kDim, Bf16{static_cast<uint16_t>(position + 2000 * list)}),
           rows.data.subspan(offset + rows.value_offset, kDim));
  }

  void refresh(Random& random) {
    const Candidates candidates(sequence_.options(), length_);
    std::vector<RankedCandidate> selected;
    int64_t rows_to_send = 0;
    for (std::set<int32_t>& held : held_) {
      std::set<int32_t> support;
      while (std::ssize(support) < candidates.num_kept) {
        support.insert(random.between(candidates.first, candidates.end - 1));
      }
      for (const int32_t position : support) selected.push_back(rank_candidate(0, position));
      for (int32_t position = 0; position < length_; ++position) {
        if (position < candidates.first || position >= candidates.end) support.insert(position);
        const bool is_here = position / kPageTokens % control_.size() == control_.rank();
        rows_to_send += int{is_here && support.contains(position) && !held.contains(position)};
      }
      held = support;
    }
    const Traffic before = communicator_.traffic();
    Traffic sent;
    const Span span{.first_position = length_};
    const int64_t size = candidates.need_scores() ? std::ssize(selected) / layout_.num_layers : 0;
    selection_.assign(selected);
    for (int64_t layer = 0; layer < layout_.num_layers; ++layer) {
      const Gather::Refresh refresh{&sequence_, &span,
                                    selection_.span().subspan(layer * size, size), &sent};
      gather_.refresh({&refresh, 1}, {layer, 1});
    }
    EXPECT_EQ(sent.gather_bytes, (communicator_.traffic() - before).gather_bytes);
    if (decodes()) {
      expect_working_set_holds_the_support();
    } else {
      EXPECT_EQ((communicator_.traffic() - before).gather_bytes,
                rows_to_send * 2 * kDim * sizeof(Bf16));
    }
  }

  void expect_working_set_holds_the_support() {
    const KvRows rows = pool_.layer(0);
    const std::vector<Bf16> pool = download(*device_, rows.data);
    for (int64_t list = 0; list < layout_.num_lists(); ++list) {
      std::multiset<int32_t> found;
      for (int32_t slot = 0; slot < sequence_.working_set.size(); ++slot) {
        const int64_t last = sequence_.working_row(layout_, list, slot) + kDim - 1;
        found.insert(pool[last].bits);
        EXPECT_EQ(pool[last + rows.value_offset].bits, pool[last].bits + 2000 * list);
      }
      EXPECT_TRUE(std::ranges::equal(found, held_[list])) << "list " << list << " at " << length_;
    }
  }

  const PageLayout layout_{ModelConfig{.heads = {2, 2, kDim}, .layers = std::vector<LayerSpec>(2)}};
  ControlChannel control_;
  std::unique_ptr<Device> device_;
  Communicator communicator_;
  PageStore store_{*device_, layout_, {{.device = kPages + 2}}};
  const PagePool& pool_ = store_.pool();
  PageStream stream_{store_};
  Gather gather_;
  Sequence sequence_;
  DeviceArray<RankedCandidate> selection_{*device_};
  std::vector<std::set<int32_t>> held_{static_cast<size_t>(layout_.num_lists())};
  int32_t stored_ = 0;
  int32_t length_ = 0;
};

using Gathering = DeviceTest;

TEST_P(Gathering, BringsExactlyTheMissingRows) {
  for (int num_ranks = 1; num_ranks <= (GetParam().is_plentiful() ? 3 : 1); ++num_ranks) {
    for (const int64_t staging_bytes : {kMiB, 10 * kKiB}) {
      run_as_threads(num_ranks, [&](Job& job) {
        GatherRig rig(job, GetParam(), staging_bytes);
        Random random(num_ranks);
        rig.slow_step(random.between(1, 10), random);
        while (rig.length() < kPages * kPageTokens - 100) {
          for (int i = random.between(0, 90); i > 0; --i) rig.fast_step();
          rig.slow_step(1, random);
        }
      });
    }
  }
}

// The tables of five refreshes, as one of three ranks makes them.
std::vector<int64_t> tables_of_refreshes(Bench& bench) {
  constexpr int32_t kLists = 3, kRanks = 3, kSink = 4, kKept = 1100, kSize = kSink + kKept + 37;
  Random random(1);
  std::vector<PagePlace> pages;
  pages.reserve(12);
  for (int64_t page = 0; page < 12; ++page) pages.push_back({page * 1'000'000, page % kRanks});
  PlaceSupportArgs place{.num_lists = kLists,
                         .num_ranks = kRanks,
                         .num_sink = kSink,
                         .num_kept = kKept,
                         .pages = bench.put(pages),
                         .positions = bench.room<int32_t>(int64_t{kLists} * kSize),
                         .counts = bench.room<int32_t>(int64_t{kRanks + 1} * kLists),
                         .counts_stride = kLists};
  std::vector<int64_t> all;
  for (int32_t length = 2000; length < 2500; length += 100) {
    std::vector<RankedCandidate> selection;
    for (int list = 0; list < kLists; ++list) {
      std::set<int32_t> kept;
      while (kept.size() < kKept) kept.insert(random.between(kSink, length - 38));
      for (const int32_t position : kept) selection.push_back(rank_candidate(0, position));
    }
    place.selection = bench.put(selection);
    place.after = {kSize, length, random.between(0, 9)};
    place.sources = bench.room<RowSource>(int64_t{kLists} * place.after.total());
    bench->place_support(place);
    place.before = {kSize, length, 99};

    std::vector<int32_t> starts = bench.get(place.counts);
    const int32_t total = std::accumulate(starts.begin(), starts.end(), 0);
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
    const ListMovesArgs moves{.offsets = {10, 100, place.pages},
                              .first_list = 2,
                              .num_lists = kLists,
                              .rank = 1,
                              .num_ranks = kRanks,
                              .sources = place.sources,
                              .working_pages = bench.put<int64_t>({0, 3'000, 9'000, 6'000, 12'000}),
                              .route_starts = bench.put(std::vector<int64_t>(kRanks + 1)),
                              .list_starts = bench.put(starts),
                              .starts_stride = kLists,
                              .moves = bench.room<KvMove>(total),
                              .names = bench.put(std::vector<RowName>(total))};
    bench->list_moves(moves);
    const DeviceSpan<KvMove> located = bench.room<KvMove>(total);
    bench->locate_rows({moves.offsets, 7, moves.names, located});
    std::ranges::copy(bench.get(place.positions), std::back_inserter(all));
    for (const DeviceSpan<KvMove> table : {moves.moves, located})
      std::ranges::copy(bench.get(table.as<int64_t>()), std::back_inserter(all));
  }
  return all;
}

TEST_P(Gathering, TablesForSeveralRanksAreThePlainOnes) {
  Bench tested(GetParam());
  Bench plain(plain_device_kind());
  EXPECT_EQ(tables_of_refreshes(tested), tables_of_refreshes(plain));
}

SFI_FOR_EVERY_DEVICE(Gathering);

}  // namespace
}  // namespace sfi::test
