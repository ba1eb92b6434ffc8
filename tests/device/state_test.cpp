// DeltaNet, the copies of states, and the row operations that only some families use.
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

using StateOps = DeviceTest;

// Three sequences, with two layers' states in two pages each. Returns the outputs and the states.
std::vector<float> mix_delta(Bench& bench, const DeltaShape& shape,
                             const std::vector<DeltaRun>& runs) {
  Random random(1);
  const int64_t num_rows = runs.back().first_row + runs.back().num_rows + runs.back().num_repeats;
  const int64_t all_key_heads = shape.first_key_head + shape.num_key_heads + 1;
  const int64_t all_heads = all_key_heads * shape.values_per_key;
  const auto vector = [&](DType type, int64_t size, double spread) {
    return bench.weight(type, 1, exact_values(random, size, spread));
  };
  const int64_t num_convolved = 2 * all_key_heads * shape.key_dim + all_heads * shape.value_dim;
  const DeltaWeights weights{vector(DType::bf16, num_convolved * shape.num_taps, 0.5),
                             vector(DType::f32, all_heads, 4),
                             vector(DType::f16, all_heads, 2),
                             {vector(DType::bf16, shape.value_dim, 1), 1e-2F}};
  const int64_t pieces = shape.num_value_heads() + 1, page = pieces * shape.state_size() + 4;
  const DeltaArgs args{
      shape,
      weights,
      {bench.put(random.floats(num_rows * shape.input_size())), num_rows, shape.input_size()},
      {bench.put(std::vector<float>(num_rows * shape.output_size())), num_rows,
       shape.output_size()},
      bench.put(runs),
      {bench.put(random.floats(6 * page)),
       bench.put<int64_t>({5 * page, 0, page, 3 * page, 2 * page, 4 * page}), shape.state_size(),
       shape.num_value_heads(), pieces}};
  bench->run_delta(args);
  std::vector<float> results = bench.get(args.outputs.data);
  std::ranges::copy(bench.get(args.states.memory), std::back_inserter(results));
  return results;
}

TEST_P(StateOps, DeltaNetTakesRunsOfAnyLengthInBothLayouts) {
  const std::vector<DeltaRun> in_place{{0, 37, 0, 0, 0}, {37, 2, 0, 2, 2}, {39, 16, 0, 4, 4}};
  const std::vector<DeltaRun> drafts{{0, 5, 0, 0, -1}, {}, {5, 1, 2, 2, 4}};
  for (const DeltaShape& shape :
       {DeltaShape{2, 2, 64, 32, 4}, DeltaShape{2, 3, 64, 16, 2, true, 1},
        DeltaShape{1, 1, 128, 128, 4, false, 2}, DeltaShape{1, 2, 64, 8, 1}}) {
    for (const auto& runs : {in_place, drafts}) {
      EXPECT_TRUE(matches_plain([&](Bench& bench) { return mix_delta(bench, shape, runs); }, 2e-4))
          << shape.input_size() << " " << runs[0].num_rows;
    }
  }
}

TEST_P(StateOps, CopiesAndClearsBlocksAndNothingElse) {
  Bench bench(GetParam());
  const DeviceSpan<float> to = bench.put(std::vector<float>(9, 9));
  bench->copy_blocks({bench.put<float>({1, 2, 3, 4, 5, 6}), to,
                      bench.put<BlockMove>({{1, 0, 2, 2, 3, 4}, {-1, 7, 1}}), 4});
  EXPECT_THAT(bench.get(to), testing::ElementsAre(2, 3, 9, 9, 5, 6, 9, 0, 9));
  const std::vector<float> many = Random(0).floats(100'000);
  const DeviceSpan<float> copy = bench.room<float>(100'000);
  bench->copy_blocks(
      {bench.put(many), copy, bench.put<BlockMove>({{0, 0, 1000, 100, 1000, 1000}}), 100'000});
  EXPECT_EQ(bench.get(copy), many);
}

TEST_P(StateOps, GatesOfEachKind) {
  for (const GateArgs& kind :
       {GateArgs{{}, {}, Activation::gelu, {301}},
        GateArgs{{}, {}, Activation::sigmoid, {64, 3, 128}}, GateArgs{.runs = {37, 1, 0, true}},
        GateArgs{.runs = {64, 3, 1, true}}}) {
    EXPECT_TRUE(matches_plain(
        [&](Bench& bench) {
          GateArgs args = kind;
          args.values = {bench.put(Random(1).floats(7 * 310L)), 7, 310};
          args.gates = Rows{bench.put(Random(2).floats(7 * 400L, 5)), 7, 400}.from_column(64);
          if (kind.runs.gate_stride == 1)
            args.thresholds = bench.weight(DType::bf16, 1, {3, -2, 0.5});
          bench->apply_gates(args);
          return bench.get(args.values.data);
        },
        2e-5));
  }
}

TEST_P(StateOps, AddsANormalisedBranchAndClearsIt) {
  Bench bench(GetParam());
  const Rows branch{bench.put<float>({1, 7, -5, 5}), 2, 2},
      rows{bench.put<float>({1, 1, 0, 2}), 2, 2};
  bench->add_normed({branch, {bench.weight(DType::f32, 1, {10, 5}), 0}, rows});
  EXPECT_TRUE(all_near(bench.get(rows.data), std::vector<float>{3, 8, -10, 7}, 1e-5));
  EXPECT_THAT(bench.get(branch.data), testing::Each(0));
}

TEST_P(StateOps, RotatesTheStartOfGatedHeadsAndScalesLateQueries) {
  for (const int size : {128, 256}) {
    EXPECT_TRUE(matches_plain(
        [&](Bench& bench) {
          Random random(1);
          const HeadShape heads{2, 1, size};
          const DeviceSpan<float> queries = bench.room<float>(2 * heads.query_size());
          const DeviceSpan<Bf16> kv = bench.room<Bf16>(4L * size);
          bench->rotate(
              {.heads = heads,
               .projected = {bench.put(exact_values(random, 12L * size, 1)), 2, 6L * size},
               .turns = bench.put(exact_values(random, 2 * 64L, 1)),
               .queries = queries,
               .kv = KvRows::packed(kv, size),
               .kv_offsets = bench.put<int64_t>({0, 2L * size}),
               .has_gates = true,
               .growth = {0.5F, 100},
               .positions = bench.put<int32_t>({99, 250})});
          std::vector<float> results = bench.get(queries);
          for (const Bf16 value : bench.get(kv)) results.push_back(to_float(value));
          return results;
        },
        1e-5));
  }
}

SFI_FOR_EVERY_DEVICE(StateOps);

}  // namespace
}  // namespace sfi::test
