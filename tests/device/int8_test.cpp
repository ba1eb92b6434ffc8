// Writing and moving int8 rows. attention_test.cpp covers reading them.
#include <numeric>

#include "kernels/cpu/stored_rows.h"
#include "model/key_factors.h"
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

using Int8Rows = DeviceTest;

// What `rotate` makes of one row at position 0, whose queries, keys and values are `projected`.
struct Written {
  Written(Bench bench, const HeadShape& shape, const std::vector<float>& projected,
          const std::vector<float>& factors)
      : heads(shape) {
    std::vector<float> no_turn(heads.head_dim, 0);
    std::fill_n(no_turn.begin(), heads.head_dim / 2, 1);
    const DeviceSpan<float> to_queries = bench.room<float>(heads.query_size());
    const DeviceSpan<Bf16> to_kv = bench.put(
        std::vector<Bf16>((2 * heads.num_kv_heads + 2) * heads.kv_row_size(), to_bf16(9)));
    bench->rotate({.heads = heads,
                   .projected = {bench.put(projected), 1, std::ssize(projected)},
                   .turns = bench.put(no_turn),
                   .queries = to_queries,
                   .kv = KvRows::packed(to_kv, heads.kv_row_size()),
                   .kv_offsets = bench.put<int64_t>({heads.kv_row_size()}),
                   .key_factors = bench.put(factors)});
    queries = bench.get(to_queries);
    kv = bench.get(to_kv);
  }

  const Bf16* key(int64_t head) const { return &kv[(1 + 2 * head) * heads.kv_row_size()]; }
  const Bf16* value(int64_t head) const { return key(head) + heads.kv_row_size(); }
  std::vector<float> elements(const Bf16* row) const {
    std::vector<float> all(heads.head_dim);
    for (int i = 0; i < heads.head_dim; ++i) all[i] = cpu::stored_element(heads, row, i);
    return all;
  }
  std::vector<uint16_t> words() const {
    std::vector<uint16_t> all(kv.size());
    std::ranges::transform(kv, all.begin(), &Bf16::bits);
    return all;
  }

  HeadShape heads;
  std::vector<float> queries;
  std::vector<Bf16> kv;  // with a row to spare at each end
};

std::vector<float> random_factors(Random& random, const HeadShape& heads) {
  std::vector<float> factors(heads.key_size() / 2);
  for (float& factor : factors) factor = std::ldexp(1.0F, random.between(-3, 3));
  return factors;
}

// The inputs are short enough that no sum rounds.
TEST_P(Int8Rows, AreWrittenAsThePlainTwinWritesThem) {
  for (const int head_dim : {64, 128}) {
    const HeadShape heads{6, 3, head_dim, KvType::int8};
    Random random(head_dim);
    const std::vector<float> projected = exact_values(random, 12 * head_dim, 1);
    const std::vector<float> factors = random_factors(random, heads);
    const Written tested(Bench(GetParam()), heads, projected, factors);
    const Written plain(Bench(plain_device_kind()), heads, projected, factors);
    EXPECT_EQ(tested.queries, plain.queries);
    EXPECT_EQ(tested.words(), plain.words());
  }
}

TEST_P(Int8Rows, KeepLogitsValuesAndNormsWhenKeysHaveOutliers) {
  for (const int size : {64, 80, 96, 128}) {
    const HeadShape heads{2, 2, size, KvType::int8};
    if (GetParam().cuda && size % 64 != 0) continue;
    Random random(size);
    std::vector<float> projected = random.floats(6 * size);
    const std::vector<float> factors = random_factors(random, heads);
    for (int i = 0; i < 2 * size; ++i) {
      const float factor = factors[i / size * (size / 2) + i % (size / 2)];
      projected[i] /= factor;
      projected[2 * size + i] *= factor;
    }
    const Written written(Bench(GetParam()), heads, projected, factors);
    for (int head = 0; head < 2; ++head) {
      const float* key = &projected[(2 + head) * size];
      const std::vector<float> stored = written.elements(written.key(head));
      // A step is about 1/50, so the sum errs by sqrt(size / 12) / 50, or under 0.07.
      EXPECT_NEAR(
          std::inner_product(stored.begin(), stored.end(), &written.queries[head * size], 0.0),
          std::inner_product(key, key + size, &projected[head * size], 0.0), 0.25);
      const double norm = std::inner_product(key, key + size, key, 0.0);
      EXPECT_NEAR(cpu::stored_squared_norm(heads, written.key(head)), norm, norm / 256);
      const double half_step = 1.01 * std::numbers::sqrt3 / kInt8Largest / 2;
      EXPECT_TRUE(all_near(written.elements(written.value(head)),
                           std::span(projected).subspan((4 + head) * size, size), half_step));
    }
  }
}

TEST_P(Int8Rows, ZerosAreZeroBytesAndNanStaysNan) {
  const HeadShape heads{1, 1, 64, KvType::int8};
  std::vector<float> projected(3 * 64, 0);
  projected.back() = std::numeric_limits<float>::quiet_NaN();
  const Written written(Bench(GetParam()), heads, projected, std::vector<float>(32, 1));
  for (int i = 0; i < heads.kv_row_size(); ++i) EXPECT_EQ(written.key(0)[i].bits, 0);
  EXPECT_TRUE(std::isnan(written.elements(written.value(0)).back()));
}

TEST_P(Int8Rows, AreCopiedWholeAndAlone) {
  constexpr int64_t kSize = HeadShape{1, 1, 64, KvType::int8}.kv_row_size();
  const std::vector<Bf16> page = Random(2).bf16s(kSize * 2 * kPageTokens);
  std::vector<Bf16> expected(6 * kSize, to_bf16(9));
  Bench bench(GetParam());
  const DeviceSpan<Bf16> packed = bench.put(expected);
  bench->copy_kv({kSize, KvRows::paged(bench.put(page), kSize), KvRows::packed(packed, kSize),
                  bench.put<KvMove>({{255 * kSize, 0}, {3 * kSize, 4 * kSize}})});
  for (const auto& [to, from] : {std::pair{0, 255}, {1, 511}, {4, 3}, {5, 259}})
    std::copy_n(&page[from * kSize], kSize, &expected[to * kSize]);
  EXPECT_TRUE(std::ranges::equal(bench.get(packed), expected, {}, &Bf16::bits, &Bf16::bits));
}

SFI_FOR_EVERY_DEVICE(Int8Rows);

// Two query heads of three rotary pairs share a KV head, and have one input.
TEST(KeyFactors, BalanceKeysAgainstQueries) {
  const HeadShape heads{2, 1, 6};
  std::deque<std::vector<float>> memory;
  const auto column = [&](const std::vector<float>& values) {
    return HostTensor{DType::f32, std::ssize(values), 1,
                      std::as_bytes(std::span(memory.emplace_back(values)))};
  };
  const auto weight = [&](Role role, const std::vector<float>& values) {
    return HostWeight{{role, 0}, column(values)};
  };
  HostWeights plain{{weight(Role::attention_norm, {2}),
                     weight(Role::query, {1, 16, 1, 1, 16, 1, 1, 16, 1, 1, 16, 1}),
                     weight(Role::key, {16, 1, 1, 16, 1, 1})}};
  EXPECT_THAT(key_factors(heads, plain, 0), testing::ElementsAre(4, 0.25, 1));
  plain.tensors.back().bias = column({0, 0, 0, 0, 0, 180});
  EXPECT_THAT(key_factors(heads, plain, 0), testing::ElementsAre(4, 0.25, 8));

  HostWeights normed{{weight(Role::attention_norm, {2}), weight(Role::key, {5, 5, 5, 5, 5, 5}),
                      weight(Role::key_norm, {1, 64, 1, 1, 64, 1}),
                      weight(Role::query_norm, {1, 1, 4, 1, 1, 4}),
                      weight(Role::query, std::vector<float>(12, 100))}};
  EXPECT_THAT(key_factors(heads, normed, 0), testing::ElementsAre(1, 8, 0.5));
  normed.tensors.back().values = column(std::vector<float>(12, 0));
  EXPECT_THAT(key_factors(heads, normed, 0), testing::Each(1));
}

}  // namespace
}  // namespace sfi::test
