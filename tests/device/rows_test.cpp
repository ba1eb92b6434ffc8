// The operations that move and rotate rows, against values worked out here.
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

using RowOps = DeviceTest;

std::vector<float> as_floats(const std::vector<Bf16>& values) {
  std::vector<float> floats(values.size());
  std::ranges::transform(values, floats.begin(), [](Bf16 value) { return to_float(value); });
  return floats;
}

TEST_P(RowOps, EmbedsFromEveryType) {
  for (const DType type : {DType::bf16, DType::f16, DType::f32}) {
    Bench bench(GetParam());
    const Rows output{bench.room<float>(4), 2, 2};
    const Weight table = bench.weight(type, 3, {1, 2, 3, 4, -5, 0.25});
    bench->embed({table, bench.put<Token>({2, 0}), output, 12});
    EXPECT_THAT(bench.get(output.data), testing::ElementsAre(-60, 3, 12, 24));
  }
}

TEST_P(RowOps, EmbedsFromInt8) {
  Bench bench(GetParam());
  const Rows output{bench.room<float>(4), 2, 2};
  bench->embed(
      {bench.weight(DType::int8, 3, {254, 2, 3, 4, -63.5, 1}), bench.put<Token>({2, 0}), output});
  EXPECT_THAT(bench.get(output.data), testing::ElementsAre(-63.5, 1, 254, 2));
}

TEST_P(RowOps, AnglesAreExactAtFarPositions) {
  const std::vector<int32_t> positions{0, 131'071, 1'000'003};
  const std::vector<double> frequencies{1, 0.8659643233600653, 1e-3, 1 / 3580165449.0};
  Bench bench(GetParam());
  const DeviceSpan<float> turns = bench.room<float>(24);
  bench->rotary({bench.put(positions), bench.put(frequencies), 1.25, turns});
  std::vector<float> expected;
  for (const long double position : positions) {
    for (const double f : frequencies)
      expected.push_back(static_cast<float>(1.25L * cosl(position * f)));
    for (const double f : frequencies)
      expected.push_back(static_cast<float>(1.25L * sinl(position * f)));
  }
  EXPECT_TRUE(all_near(bench.get(turns), expected, 2e-7));
}

TEST_P(RowOps, RotatesHalvesAndStoresKeysAndValues) {
  constexpr int64_t kDim = 64;
  const HeadShape heads{2, 2, kDim};
  Random random(1);
  const std::vector<float> projected = exact_values(random, 6 * kDim, 1);
  std::vector<float> quarter_turn(kDim, 0);
  std::fill(quarter_turn.begin() + kDim / 2, quarter_turn.end(), 1);

  Bench bench(GetParam());
  const DeviceSpan<float> queries = bench.room<float>(2 * kDim);
  const DeviceSpan<Bf16> kv = bench.put(std::vector<Bf16>(5 * kDim, to_bf16(9)));
  bench->rotate({.heads = heads,
                 .projected = {bench.put(projected), 1, 6 * kDim},
                 .turns = bench.put(quarter_turn),
                 .queries = queries,
                 .kv = KvRows::packed(kv, kDim),
                 .kv_offsets = bench.put<int64_t>({kDim})});

  const auto append = [&](std::vector<float>& to, int64_t head, bool turned) {
    const float* values = &projected[head * kDim];
    for (int64_t i = 0; i < kDim; ++i) {
      const float partner = i < kDim / 2 ? -values[i + kDim / 2] : values[i - kDim / 2];
      to.push_back(turned ? partner : values[i]);
    }
  };
  std::vector<float> expected_queries;
  std::vector<float> expected_kv(kDim, 9);
  for (int64_t head = 0; head < 2; ++head) {
    append(expected_queries, head, true);
    append(expected_kv, 2 + head, true);
    append(expected_kv, 4 + head, false);
  }
  EXPECT_TRUE(all_near(bench.get(queries), expected_queries, 0));
  EXPECT_TRUE(all_near(as_floats(bench.get(kv)), expected_kv, 0));
}

TEST_P(RowOps, StoresRowsAsTheyAreWithoutTurns) {
  constexpr int64_t kDim = 64;
  Random random(3);
  const std::vector<float> projected = exact_values(random, 3 * kDim, 1);
  Bench bench(GetParam());
  const DeviceSpan<float> queries = bench.room<float>(kDim);
  const DeviceSpan<Bf16> kv = bench.room<Bf16>(2 * kDim);
  bench->rotate({.heads = {1, 1, kDim},
                 .projected = {bench.put(projected), 1, 3 * kDim},
                 .queries = queries,
                 .kv = KvRows::packed(kv, kDim),
                 .kv_offsets = bench.put<int64_t>({0})});
  std::vector<float> stored = bench.get(queries);
  std::ranges::copy(as_floats(bench.get(kv)), std::back_inserter(stored));
  EXPECT_TRUE(all_near(stored, projected, 0));
}

TEST_P(RowOps, CopiesRowsOutOfAPageAndNothingElse) {
  constexpr int64_t kDim = 64;
  const std::vector<Bf16> page = Random(2).bf16s(kDim * 2 * kPageTokens);
  Bench bench(GetParam());
  const DeviceSpan<Bf16> packed = bench.put(std::vector<Bf16>(6 * kDim, to_bf16(9)));
  bench->copy_kv({kDim, KvRows::paged(bench.put(page), kDim), KvRows::packed(packed, kDim),
                  bench.put<KvMove>({{255 * kDim, 0}, {3 * kDim, 4 * kDim}})});
  std::vector<float> expected(6 * kDim, 9);
  for (const auto& [to, from] : {std::pair{0, 255}, {1, 511}, {4, 3}, {5, 259}}) {
    for (int64_t i = 0; i < kDim; ++i) expected[to * kDim + i] = to_float(page[from * kDim + i]);
  }
  EXPECT_TRUE(all_near(as_floats(bench.get(packed)), expected, 0));
}

TEST_P(RowOps, PackingRoundsOnlyTheNarrowValues) {
  Bench bench(GetParam());
  constexpr int64_t kRows = 3, kNarrow = 1028, kStride = 1036;
  std::vector<float> values = Random(4).floats(kRows * kStride);
  PackArgs args{{bench.put(values), kRows, kStride}, kNarrow};
  args.packed = bench.room<std::byte>(args.packed_bytes());
  bench->pack(args);
  args.rows.data = bench.room<float>(std::ssize(values));
  bench->unpack(args);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % kStride < kNarrow) values[i] = to_float(to_bf16(values[i]));
  }
  EXPECT_EQ(bench.get(args.rows.data), values);
}

SFI_FOR_EVERY_DEVICE(RowOps);

}  // namespace
}  // namespace sfi::test
