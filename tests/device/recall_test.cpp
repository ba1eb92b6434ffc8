#include <ranges>
#include <set>

#include "kernels/cpu/stored_rows.h"
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

constexpr int32_t kSketchedLayers = 2, kSupport = 90;

// A context's pages, and their sketch on a device. Each channel has a mean and a size of its own.
class Sketched {
 public:
  Sketched(Bench& bench, const HeadShape& heads, int32_t num_pages)
      : bench_(bench), heads_(heads), num_pages_(num_pages) {
    Random random(num_pages);
    const int64_t row_size = heads.kv_row_size();
    const std::vector<float> means = exact_values(random, heads.head_dim, 2);
    const int64_t num_sketches = int64_t{num_pages} * places_.num_lists;
    kv_.resize(num_sketches * 2 * kPageTokens * row_size);
    for (int64_t at = 0; at < std::ssize(kv_); at += row_size) {
      std::vector<float> row = exact_values(random, heads.head_dim, 1);
      for (size_t i = 0; i < row.size(); ++i)
        row[i] = means[i] + row[i] * static_cast<float>(1 + i % 3);
      cpu::store_row(heads, row.data(), 0, &kv_[at]);
    }
    const int64_t page_size = std::ssize(kv_) / num_pages;
    std::vector<int64_t> pool_pages(places_.num_pool_pages(num_pages));
    for (int64_t offset = 0; int64_t& page : pool_pages | std::views::reverse)
      page = std::exchange(offset, offset + page_size);
    std::vector<KvMove> moves;
    for (int32_t page = 0; page < num_pages; ++page) {
      for (int32_t list = 0; list < places_.num_lists; ++list) {
        moves.push_back({std::ssize(moves) * 2 * kPageTokens * row_size,
                         places_.offset(pool_pages.data(), page, list)});
      }
    }
    pool_ = bench.put(std::vector<Bf16>(pool_pages.size() * page_size));
    pool_pages_ = bench.put(pool_pages);
    bench->sketch(
        {heads, KvRows::paged(bench.put(kv_), row_size), row_size, pool_, bench.put(moves)});
  }

  std::vector<std::byte> bytes() const { return bench_.get(pool_.as<std::byte>()); }

  // Of the last layer.
  float element(int kv_head, int32_t position, bool of_value, int channel) const {
    const int64_t list =
        int64_t{position / kPageTokens + 1} * places_.num_lists - heads_.num_kv_heads + kv_head;
    const int64_t row = (2 * list + int{of_value}) * kPageTokens + position % kPageTokens;
    return cpu::stored_element(heads_, &kv_[row * heads_.kv_row_size()], channel);
  }

  // The last layer, with a row for each count. Every list's support is each third of the first
  // tokens. Later rows have fewer pages.
  RecallLayer layer(const std::vector<int32_t>& counts) const {
    std::vector<int32_t> positions(int64_t{places_.num_lists} * (kSupport + 5));
    for (int32_t i = 0; i < std::ssize(positions); ++i) positions[i] = i % (kSupport + 5) * 3;
    std::vector<RecallRow> rows;
    int32_t total = 0;
    for (int32_t num_pages = num_pages_; const int32_t count : counts) {
      rows.push_back({pool_pages_, bench_.put(positions), kSupport, num_pages, count, total});
      total += num_pages--;
    }
    RecallLayer layer{heads_,
                      places_,
                      places_.num_lists - heads_.num_kv_heads,
                      pool_,
                      bench_.put(rows),
                      total + 3,
                      static_cast<int32_t>(round_up(std::ranges::max(counts), kPageTokens))};
    layer.chosen = bench_.put(std::vector<RankedCandidate>(layer.num_tasks() * layer.most_count));
    return layer;
  }

 private:
  Bench& bench_;
  HeadShape heads_;
  int32_t num_pages_;
  SketchPlaces places_ = SketchPlaces::of(heads_, int64_t{kSketchedLayers} * heads_.num_kv_heads);
  std::vector<Bf16> kv_;
  DeviceSpan<Bf16> pool_;
  DeviceSpan<const int64_t> pool_pages_;
};

using Recalling = DeviceTest;

TEST_P(Recalling, ASketchHasThePlainOnesBits) {
  for (const HeadShape& heads : {HeadShape{1, 1, 64}, {1, 1, 128, KvType::int8}}) {
    Bench tested(GetParam());
    Bench plain(plain_device_kind());
    EXPECT_TRUE(Sketched(tested, heads, 2).bytes() == Sketched(plain, heads, 2).bytes());
  }
}

TEST_P(Recalling, ChoosesWhatThePlainLoopsChoose) {
  for (const auto& [heads, num_pages] :
       {std::pair{HeadShape{6, 2, 64}, 4}, {{1, 1, 64}, 27}, {{7, 1, 128}, 4}}) {
    EXPECT_TRUE(matches_plain(
        [&](Bench& bench) {
          Random random(3);
          const RecallLayer layer = Sketched(bench, heads, num_pages).layer({37, 0, 300});
          bench->choose_recalled({layer, bench.put(exact_values(random, 3 * heads.query_size(), 1)),
                                  bench.put(exact_values(random, 3 * partial_size(heads), 2)),
                                  0.1F});
          std::vector<float> found;
          for (const RankedCandidate chosen : bench.get(layer.chosen)) {
            if (chosen == 0) continue;
            found.insert(found.end(), {score_of(chosen), static_cast<float>(position_of(chosen))});
          }
          EXPECT_EQ(found.size(), 2 * (37 + 300) * heads.num_kv_heads);
          return found;
        },
        1e-4))
        << heads.num_heads;
  }
}

TEST_P(Recalling, FindsTheKeysThatTheHeadsLookForUnlessTheSupportHasThem) {
  const HeadShape heads{3, 1, 64};
  const std::array sought{1000, 30, 31};  // the support has the second
  Bench bench(GetParam());
  const Sketched sketched(bench, heads, 4);
  std::vector<float> queries, partials(partial_size(heads));
  for (size_t head = 0; head < sought.size(); ++head) {
    for (int i = 0; i < heads.head_dim; ++i) {
      const float own = sketched.element(0, sought[head], false, i);
      queries.push_back(own - sketched.element(0, 500, false, i));
      partials[heads.query_size() + head] += queries.back() * own;
    }
  }
  const RecallLayer layer = sketched.layer({20});
  bench->choose_recalled({layer, bench.put(queries), bench.put(partials), 1});
  std::set<int32_t> found;
  for (const RankedCandidate chosen : bench.get(layer.chosen.first(20)))
    found.insert(position_of(chosen));
  EXPECT_EQ(found.size(), 20);
  EXPECT_TRUE(found.contains(1000) && found.contains(31) && !found.contains(30));
}

TEST_P(Recalling, AttendsAsThePlainLoopsDo) {
  for (const HeadShape& heads : {HeadShape{6, 2, 64}, {9, 1, 128}}) {
    EXPECT_TRUE(matches_plain(
        [&](Bench& bench) {
          Random random(3);
          const RecallLayer layer = Sketched(bench, heads, 4).layer({37, 0, 300});
          std::vector<RankedCandidate> chosen(layer.chosen.size());
          for (int32_t i = 0; i < std::ssize(chosen); ++i)
            chosen[i] = rank_candidate(0, i * 7 % 512);
          upload(*bench, chosen, layer.chosen);
          const auto partials = bench.put(random.floats(3 * partial_size(heads), 3));
          bench->attend_recalled(
              {layer, bench.put(random.floats(3 * heads.query_size())), partials, 0.05F});
          return bench.get(partials);
        },
        1e-4))
        << heads.num_heads;
  }
}

// With one token recalled and none in the support, the output is that token's value. The queries
// are the channels' unit vectors, so the log-sum-exps are its key. Four bits over under four times
// a channel's size should err by under a tenth of it.
TEST_P(Recalling, RecalledRowsAreNearTheStoredOnes) {
  for (const HeadShape& heads : {HeadShape{64, 1, 64, KvType::int8}, {128, 1, 128}}) {
    Bench bench(GetParam());
    const Sketched sketched(bench, heads, 2);
    const RecallLayer layer = sketched.layer({1});
    std::vector<float> queries(heads.query_size()), empty(partial_size(heads), -INFINITY);
    for (int64_t i = 0; i < heads.head_dim; ++i) queries[i * heads.head_dim + i] = 1;
    std::fill_n(empty.begin(), heads.query_size(), 0.0F);
    for (const int32_t position : {0, 63, 64, 255, 256, 400, 511}) {
      upload(*bench, std::vector{rank_candidate(0, position)}, layer.chosen.first(1));
      const auto partials = bench.put(empty);
      bench->attend_recalled({layer, bench.put(queries), partials, 1});
      const std::vector<float> found = bench.get(partials);
      for (const bool of_value : {false, true}) {
        double squares = 0;
        for (int i = 0; i < heads.head_dim; ++i) {
          const float error = found[of_value ? i : heads.query_size() + i] -
                              sketched.element(0, position, of_value, i);
          squares += std::pow(error / static_cast<float>(1 + i % 3), 2);
        }
        ASSERT_LT(std::sqrt(squares / heads.head_dim), 0.13) << position << ", " << of_value;
      }
    }
  }
}

TEST_P(Recalling, QueriesThatAreNotFiniteStayInsideTheSketch) {
  const HeadShape heads{2, 1, 64};
  for (const float value : {NAN, INFINITY}) {
    Bench bench(GetParam());
    const RecallLayer layer = Sketched(bench, heads, 2).layer({100});
    bench->choose_recalled({layer, bench.put(std::vector(heads.query_size(), value)),
                            bench.put(std::vector(partial_size(heads), value)), 1});
    for (const RankedCandidate chosen : bench.get(layer.chosen))
      ASSERT_TRUE(chosen == 0 ||
                  (position_of(chosen) >= 0 && position_of(chosen) < 2 * kPageTokens));
  }
}

SFI_FOR_EVERY_DEVICE(Recalling);

}  // namespace
}  // namespace sfi::test
