#include <limits>

#include "kernels/cpu/stored_rows.h"
#include "tests/device/device_test.h"
#include "worker/attention_tables.h"

namespace sfi::test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// The last `num_rows` of `length` tokens, on a rank that holds every `num_ranks`th page.
struct GroupCase {
  int32_t num_rows, length;
  bool selects = false;
  int32_t rank = 0, num_ranks = 1;
  // If positive, the rows are tails of up to this many from several sequences, and some do not
  // select.
  int32_t longest_tail = 0;
};

// Memory that holds no token is NaN, and pages and partials are in reverse order.
class Problem {
 public:
  Problem(const HeadShape& heads, const std::vector<GroupCase>& cases, double query_spread = 1)
      : heads_(heads), page_size_(heads.num_kv_heads * heads.kv_row_size() * 2 * kPageTokens) {
    for (const GroupCase& c : cases) add_group(c);
    for (AttentionPage& page : pages_)
      page.offset = std::ssize(pages_) * page_size_ - page_size_ - page.offset;
    for (AttentionRow& row : rows_)
      row.partial_index = static_cast<int32_t>(rows_.size()) - 1 - row.partial_index;
    queries_ = random_.floats(std::ssize(rows_) * heads.query_size(), query_spread);
    kv_.resize(std::ssize(pages_) * page_size_);
    for (int64_t at = 0; at < std::ssize(kv_); at += heads.kv_row_size()) {
      // Each int8 row has a scale of its own, and some are all zeros.
      const double spread = heads.kv_type == KvType::int8 ? random_.between(0, 8) / 8.0 : 1;
      const std::vector<float> row = random_.floats(heads.head_dim, spread);
      cpu::store_row(heads, row.data(), cpu::sum_of_squares(row.data(), heads.head_dim), &kv_[at]);
    }
    for (const AttentionPage& page : pages_) {
      for (int64_t i = 0; i < page_size_; ++i) {
        if (i / heads.kv_row_size() % kPageTokens >= page.num_tokens)
          kv_[page.offset + i] = to_bf16(kNan);
      }
    }
  }

  AttentionArgs upload(Bench& bench, int64_t kv_offset = 0) const {
    const DeviceSpan<Bf16> kv = bench.room<Bf16>(kv_offset + std::ssize(kv_));
    bench->upload(std::as_bytes(std::span(kv_)), kv.subspan(kv_offset).as<std::byte>());
    std::vector<AttentionPage> pages = pages_;
    for (AttentionPage& page : pages) page.offset += kv_offset;
    return {.heads = heads_,
            .queries = bench.put(queries_),
            .kv = kv,
            .groups = bench.put(groups_),
            .rows = bench.put(rows_),
            .pages = bench.put(pages),
            .bounds = bounds_of(groups_),
            .partials = bench.put(std::vector<float>(rows_.size() * partial_size(heads_), kNan)),
            .evidence = bench.put(std::vector<float>(evidence_size_, kNan)),
            .scale = 1.125F * heads_.usual_scale()};
  }

  // The partials without their padding, then the evidence that is defined. Norms are scaled to 1.
  std::vector<float> results(Bench& bench, const AttentionArgs& args) const {
    std::vector<float> values;
    const std::vector<float> partials = bench.get(args.partials);
    for (int64_t i = 0; i < std::ssize(partials); ++i) {
      if (i % partial_size(heads_) < heads_.query_size() + heads_.num_heads)
        values.push_back(partials[i]);
    }
    const std::vector<float> evidence = bench.get(args.evidence);
    for (const AttentionGroup& group : groups_) {
      for (const AttentionRow& first : std::span(rows_).subspan(group.first_row, group.num_rows)) {
        if (first.evidence.offset < 0 || first.evidence.first_line > 0) continue;
        const int64_t page_lines = int64_t{heads_.num_kv_heads} * first.evidence.num_lines;
        for (int64_t line = 0; line < group.num_pages * page_lines; ++line) {
          const AttentionPage& page = pages_[group.first_page + line / page_lines];
          const bool norms = (line + 1) % first.evidence.num_lines == 0;
          for (int32_t i = 0; i < page.num_tokens && page.first_position + i <= first.position;
               ++i) {
            values.push_back(evidence[first.evidence.offset + line * kPageTokens + i] /
                             static_cast<float>(norms ? heads_.head_dim : 1));
          }
        }
      }
    }
    return values;
  }

  std::vector<float> operator()(Bench& bench) const {
    const AttentionArgs args = upload(bench);
    bench->attend(args);
    return results(bench, args);
  }

  const std::vector<AttentionGroup>& groups() const { return groups_; }

 private:
  void add_group(const GroupCase& c) {
    AttentionGroup group{static_cast<int32_t>(rows_.size()), c.num_rows,
                         static_cast<int32_t>(pages_.size()), 0};
    for (int32_t first = c.rank * kPageTokens; first < c.length;
         first += c.num_ranks * kPageTokens) {
      pages_.push_back({std::ssize(pages_) * page_size_, first,
                        std::min(kPageTokens, c.length - first), group.num_pages});
      ++group.num_pages;
    }
    for (int32_t done = 0, tail = 0; done < c.num_rows; ++tail) {
      const int32_t num_rows =
          std::min(c.num_rows - done, c.longest_tail > 0 ? 1 + tail % c.longest_tail : INT32_MAX);
      const bool selects = c.selects && (c.longest_tail == 0 || tail % 4 != 0);
      const int32_t num_lines = num_rows * heads_.group_size() + 1;
      for (int32_t i = 0; i < num_rows; ++i, ++done) {
        const EvidencePlace place{evidence_size_, i * heads_.group_size(), num_lines};
        rows_.push_back({std::ssize(rows_) * heads_.query_size(),
                         static_cast<int32_t>(rows_.size()), c.length - c.num_rows + done,
                         selects ? place : EvidencePlace{}});
      }
      if (selects)
        evidence_size_ += int64_t{group.num_pages} * heads_.num_kv_heads * num_lines * kPageTokens;
    }
    groups_.push_back(group);
  }

  HeadShape heads_;
  int64_t page_size_;
  Random random_{7};
  std::vector<AttentionGroup> groups_;
  std::vector<AttentionRow> rows_;
  std::vector<AttentionPage> pages_;
  int64_t evidence_size_ = 0;
  std::vector<float> queries_;
  std::vector<Bf16> kv_;
};

using Attention = DeviceTest;

TEST_P(Attention, DecodesForEveryGroupSize) {
  for (const int group_size : {1, 2, 3, 4, 7}) {
    for (const int head_dim : {64, 128}) {
      const Problem problem({2 * group_size, 2, head_dim}, {{1, 1317, true}});
      EXPECT_TRUE(matches_plain(problem)) << group_size << " " << head_dim;
    }
  }
}

TEST_P(Attention, DecodesAtEveryLengthNearAnEdge) {
  for (const int length : {1, 2, 3, 5, 6, 17, 255, 256, 257, 1023, 1024, 1025}) {
    EXPECT_TRUE(matches_plain(Problem({3, 1, 64}, {{1, length, true}}))) << length;
  }
}

TEST_P(Attention, TailsOfSeveralSequencesSelectInOneGroup) {
  for (const int num_rows : {3, 10, 55}) {
    EXPECT_TRUE(matches_plain(Problem(
        {6, 2, 64}, {{.num_rows = num_rows, .length = 600, .selects = true, .longest_tail = 3}})))
        << num_rows;
  }
}

TEST_P(Attention, ChecksAnyNumberOfDrafts) {
  for (const int rows : {4, 5, 6, 7, 8, 9, 11, 12, 14, 15, 16, 20, 47, 48, 49, 60}) {
    const HeadShape heads{1, 1, rows % 2 == 0 ? 64 : 128};
    EXPECT_TRUE(matches_plain(Problem(heads, {{rows, 1030 + 7 * rows}}))) << rows;
  }
}

TEST_P(Attention, AWindowHidesEarlierTokens) {
  for (const int32_t window : {1, 21, 256, 300}) {
    const Problem problem({4, 2, 64}, {{1, 1100}, {3, 513}, {40, 620}, {150, 600}, {1, 7}});
    EXPECT_TRUE(matches_plain([&](Bench& bench) {
      bench->prepare_attention({4, 2, 64});
      AttentionArgs args = problem.upload(bench);
      args.window = window;
      bench->attend(args);
      return problem.results(bench, args);
    })) << window;
  }
}

TEST_P(Attention, TakesHeadsOf256) {
  if (!Bench(GetParam())->takes_head_size(256)) GTEST_SKIP() << "too little shared memory";
  for (const KvType type : {KvType::bf16, KvType::int8}) {
    for (const int num_rows : {1, 7, 13, 20, 70})
      EXPECT_TRUE(matches_plain(Problem({4, 1, 256, type}, {{num_rows, 300, true}}))) << num_rows;
  }
}

TEST_P(Attention, ManyFullPages) {
  EXPECT_TRUE(matches_plain(Problem({3, 1, 64}, {{2, 37 * kPageTokens + 1, true}})));
}

TEST_P(Attention, PrefillsChunksThatStartAndEndInsidePages) {
  for (const GroupCase& c :
       std::vector<GroupCase>{{7, 7}, {17, 270}, {37, 37}, {137, 401}, {9, 1100}}) {
    EXPECT_TRUE(matches_plain(Problem({6, 2, 64}, {c}))) << c.num_rows << " " << c.length;
  }
  EXPECT_TRUE(matches_plain(Problem({7, 1, 128}, {{61, 300}})));
}

TEST_P(Attention, DividesLongAndShortSequencesBetweenBlocks) {
  for (const int num_rows : {1, 7, 13}) {
    std::vector<GroupCase> cases(37, {1, 9});
    cases[0] = cases[5] = {1, 100, false, 1, 2};  // with no page here
    cases[3] = {num_rows, 2900, true};
    cases[35] = {2, 1100, true};
    EXPECT_TRUE(matches_plain(Problem({4, 1, 64}, cases))) << num_rows;
  }
}

TEST_P(Attention, DividesLongTailsBesideAPrefill) {
  EXPECT_TRUE(matches_plain(Problem(
      {4, 1, 64}, {{17, 900, true}, {70, 300}, {3, 500}, {64, 700}, {33, 100, false, 1, 2}})));
}

TEST_P(Attention, DividesAChunkOnlyIfItLeavesTheGpuIdle) {
  EXPECT_TRUE(matches_plain(Problem({4, 2, 128}, {{256, 391, true}})));
  EXPECT_TRUE(matches_plain(Problem({1, 1, 128}, {{100, 3000}})));
  EXPECT_TRUE(matches_plain(Problem({2, 1, 64}, {{100, 100, false, 1, 2}})));  // it has no page
}

TEST_P(Attention, ALibraryTakesThePagesThatNeedNoMask) {
  const auto agrees = [&](const HeadShape& heads, const std::vector<GroupCase>& cases) {
    const Problem problem(heads, cases);
    return matches_plain([&](Bench& bench) {
      const std::string note = bench->prepare_attention(heads);
      EXPECT_THAT(note, testing::Not(testing::HasSubstr("other results")));
      return problem(bench);
    });
  };
  // Several runs, of which the first has no such page. Then one run, whose pages are split.
  EXPECT_TRUE(agrees({2, 2, 64}, {{530, 700}, {1, 300, true}, {65, 1200, false, 1, 2}}));
  EXPECT_TRUE(agrees({3, 1, 128}, {{70, 2400}}));
  EXPECT_TRUE(
      agrees({2, 1, 64}, {{.num_rows = 70, .length = 600, .selects = true, .longest_tail = 3}}));
}

TEST_P(Attention, OtherHeadSizesWorkOrAreRefused) {
  for (const int head_dim : {16, 32, 80, 96}) {
    const std::string refused =
        refusal([&] { Bench(GetParam())->check_supports({.heads = {4, 2, head_dim}}); });
    if (refused.find("--device cpu") != std::string::npos) continue;
    for (const KvType type : {KvType::bf16, KvType::int8}) {
      EXPECT_TRUE(matches_plain(Problem({4, 2, head_dim, type}, {{19, 300}, {2, 290, true}})))
          << head_dim << " " << name_of(type);
    }
  }
}

TEST_P(Attention, MixesGroupsAndShards) {
  // One shard is empty, and in another the first rows see nothing.
  const Problem problem({6, 3, 64}, {{1, 700, true, 1, 2},
                                     {1, 100, true, 2, 3},
                                     {40, 270, false, 1, 2},
                                     {2, 257, false, 1, 2},
                                     {16, 530, true},
                                     {30, 30, false, 1, 2}});
  EXPECT_TRUE(matches_plain(problem));
}

TEST_P(Attention, SurvivesHugeLogits) {
  constexpr double kSpread = 100;  // errors in the logits grow with it
  EXPECT_TRUE(
      matches_plain(Problem({3, 1, 64}, {{1, 600}, {20, 600}}, kSpread), kSpread * tolerance()));
}

TEST_P(Attention, MergesOverPagesGivenInTwoCalls) {
  const Problem problem({4, 2, 64}, {{1, 1000, true}, {23, 700}, {40, 600}, {70, 300}});
  Bench bench(GetParam());
  AttentionArgs args = problem.upload(bench);
  std::vector<AttentionGroup> first_pages = problem.groups();
  std::vector<AttentionGroup> later_pages = problem.groups();
  for (AttentionGroup& group : first_pages) group.num_pages = 1;
  for (AttentionGroup& group : later_pages) {
    ++group.first_page;
    --group.num_pages;
  }
  args.groups = bench.put(later_pages);
  bench->attend(args);
  args.groups = bench.put(first_pages);
  args.merge = true;
  bench->attend(args);
  Bench plain(plain_device_kind());
  EXPECT_TRUE(all_near(problem.results(bench, args), problem(plain), tolerance()));
}

TEST_P(Attention, APagePastTwoToTheThirtyOneElementsActsAsTheFirst) {
  const Problem problem({3, 1, 64}, {{1, 300, true}, {30, 100}});
  Bench bench(GetParam());
  const AttentionArgs far = problem.upload(bench, (int64_t{1} << 32) + 16384);
  bench->attend(far);
  EXPECT_TRUE(all_near(problem.results(bench, far), problem(bench), 0));
}

TEST_P(Attention, DecodesFromInt8) {
  for (const int group_size : {1, 2, 3, 7}) {
    for (const int head_dim : {64, 128}) {
      const Problem problem({2 * group_size, 2, head_dim, KvType::int8}, {{1, 1317, true}});
      EXPECT_TRUE(matches_plain(problem)) << group_size << " " << head_dim;
    }
  }
  for (const int length : {1, 2, 3, 5, 6, 17, 63, 255, 256, 257, 1023, 1024, 1025}) {
    EXPECT_TRUE(matches_plain(Problem({3, 1, 64, KvType::int8}, {{1, length, true}}))) << length;
  }
}

TEST_P(Attention, PrefillsFromInt8) {
  for (const GroupCase& c : std::vector<GroupCase>{{7, 7}, {17, 270}, {137, 401}, {9, 1100}}) {
    EXPECT_TRUE(matches_plain(Problem({6, 2, 64, KvType::int8}, {c})))
        << c.num_rows << " " << c.length;
  }
  EXPECT_TRUE(matches_plain(Problem({7, 1, 128, KvType::int8}, {{61, 301}})));
}

TEST_P(Attention, MixesGroupsAndShardsOfInt8) {
  const Problem problem({6, 3, 64, KvType::int8},
                        {{1, 700, true, 1, 2},
                         {1, 100, true, 2, 3},
                         {40, 270, false, 1, 2},
                         {.num_rows = 55, .length = 600, .selects = true, .longest_tail = 3}});
  EXPECT_TRUE(matches_plain(problem));
}

TEST_P(Attention, MergeWeighsByLogSumExpAndAnEmptyShardIsNeutral) {
  constexpr float kEmpty = -std::numeric_limits<float>::infinity();
  const HeadShape heads{4, 1, 2};
  Bench bench(GetParam());
  const float log3 = std::log(3.0F);
  const auto into = bench.put<float>({4, 0, 1, 2, 0, 0, 0, 0, 0, 5, kEmpty, kEmpty});
  bench->merge(
      {heads, bench.put<float>({0, 4, 0, 0, 7, 8, 0, 0, log3, kEmpty, -90, kEmpty}), into});
  const std::vector<float> expected{1, 3, 1, 2, 7, 8, 0, 0, std::log(4.0F), 5, -90, kEmpty};
  EXPECT_TRUE(all_near(bench.get(into), expected, 1e-6));
}

SFI_FOR_EVERY_DEVICE(Attention);

}  // namespace
}  // namespace sfi::test
