#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

struct Case {
  int64_t rows, inputs;
  std::vector<int64_t> outputs;
  Combine combine;
  std::vector<DType> types{DType::bf16};  // used in turn
  bool norm_and_bias = false;
  float scale = 1;
};

// Rows are padded, and the padding must come back untouched.
std::vector<float> multiply(Bench& bench, const Case& c) {
  Random random(c.rows * 1000 + c.inputs);
  std::vector<Projection> projections;
  int64_t width = 0;
  for (const int64_t outputs : c.outputs) {
    const DType type = c.types[projections.size() % c.types.size()];
    const double spread = 1 / std::sqrt(static_cast<double>(c.inputs));
    Projection projection{
        bench.weight(type, outputs, exact_values(random, outputs * c.inputs, spread))};
    if (c.norm_and_bias)
      projection.bias = bench.weight(vector_type(type), 1, exact_values(random, outputs, 0.5));
    projections.push_back(projection);
    width = c.combine == Combine::gate ? outputs : width + outputs;
  }
  const Norm norm{bench.weight(vector_type(c.types[0]), 1, exact_values(random, c.inputs, 0.5)),
                  1e-5F};
  const Rows input{bench.put(random.floats(c.rows * (c.inputs + 4), 0.7)), c.rows, c.inputs + 4};
  const Rows output{bench.put(random.floats(c.rows * (width + 3))), c.rows, width + 3};
  bench->linear(
      {input, c.norm_and_bias ? &norm : nullptr, projections, c.combine, output, c.scale});
  return bench.get(output.data);
}

class Linear : public DeviceTest {
 protected:
  testing::AssertionResult agrees(const Case& c) {
    return matches_plain([&](Bench& bench) { return multiply(bench, c); });
  }
};

TEST(PlainLinear, GivesAProductWorkedByHand) {
  Bench bench(plain_device_kind());
  const Projection projection{bench.weight(DType::f16, 2, {1, 2, -3, 0.5}),
                              bench.weight(DType::bf16, 1, {10, 20})};
  const Rows output{bench.put<float>({100, 200}), 1, 2};
  bench->linear(
      {{bench.put<float>({2, 4}), 1, 2}, nullptr, {&projection, 1}, Combine::add, output});
  EXPECT_THAT(bench.get(output.data), testing::ElementsAre(120, 216));
  bench->linear(
      {{bench.put<float>({2, 4}), 1, 2}, nullptr, {&projection, 1}, Combine::add, output, 0.25F});
  EXPECT_THAT(bench.get(output.data), testing::ElementsAre(125, 220));
}

TEST(PlainLinear, ScalesEachRowOfInt8) {
  Bench bench(plain_device_kind());
  // The first three rows become 127 and 3 steps of 2, -127 and 1 of 0.5, and zeros.
  const Projection projection{bench.weight(DType::int8, 4, {254, 5.2F, -63.5, 0.3F, 0, 0, NAN, 1}),
                              bench.weight(DType::bf16, 1, {10, 20, 30, 40})};
  const Rows output{bench.room<float>(4), 1, 4};
  bench->linear(
      {{bench.put<float>({1, 2}), 1, 2}, nullptr, {&projection, 1}, Combine::concatenate, output});
  EXPECT_THAT(bench.get(output.data), testing::ElementsAre(276, -42.5, 30, testing::IsNan()));
}

TEST_P(Linear, Int8OfAnyShape) {
  for (const int64_t rows : {1, 3, 6, 16, 17, 50}) {
    for (const int64_t inputs : {17, 288, 1056}) {
      EXPECT_TRUE(agrees({rows, inputs, {37, 5}, Combine::concatenate, {DType::int8}}))
          << rows << " " << inputs;
      EXPECT_TRUE(agrees({rows, inputs, {53}, Combine::add, {DType::int8}}))
          << rows << " " << inputs;
    }
  }
  EXPECT_TRUE(
      agrees({17, 4096, {2051}, Combine::add, {DType::int8}}));  // a GPU widens it in two parts
}

TEST_P(Linear, EveryFp8CodeHasItsValue) {
  std::vector<float> expected(256), identity(size_t{256} * 256);
  std::vector<std::byte> bytes(matrix_bytes(DType::fp8, 1, 256));
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const double size =
        std::ldexp(exponent == 0 ? fraction : 8 + fraction, std::max(exponent, 1) - 10);
    expected[code] = static_cast<float>((code < 128 ? size : -size) / 4);
    bytes[code] = static_cast<std::byte>(code);
    identity[code * size_t{257}] = 1;
  }
  constexpr float kScale = 0.25F;
  std::memcpy(&bytes[256], &kScale, sizeof kScale);
  Bench bench(GetParam());
  const Projection projection{bench->load({DType::fp8, 1, 256, bytes})};
  const Rows input{bench.put(identity), 256, 256};
  for (const int64_t at_once : {8, 256}) {
    const Rows output{bench.room<float>(256), 256, 1};
    for (int64_t first = 0; first < 256; first += at_once) {
      bench->linear({input.slice(first, at_once),
                     nullptr,
                     {&projection, 1},
                     Combine::concatenate,
                     output.slice(first, at_once)});
    }
    EXPECT_EQ(bench.get(output.data), expected);
  }
}

TEST_P(Linear, Fp8OfAnyShapeAndBlock) {
  for (const int shift : {5, 7, kScalePerRow}) {
    for (const int64_t rows : {1, 7, 10, 17, 66}) {
      for (const int64_t inputs : {37, 1120}) {
        const Case c{rows,         inputs,
                     {37, 37},     rows % 2 == 0 ? Combine::gate : Combine::concatenate,
                     {DType::fp8}, true};
        EXPECT_TRUE(matches_plain([&](Bench& bench) {
          bench.fp8_scale_shift = shift;
          return multiply(bench, c);
        })) << shift
            << " " << rows << " " << inputs;
      }
    }
  }
  EXPECT_TRUE(agrees({3, 160, {9, 9}, Combine::concatenate, {DType::fp8, DType::bf16}}));
}

TEST_P(Linear, AnyNumberOfRows) {
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 13, 14, 17, 24, 37, 49, 64, 65, 77, 97}) {
    EXPECT_TRUE(agrees({rows, 96, {37, 17, 5}, Combine::concatenate})) << rows;
    EXPECT_TRUE(agrees({rows, 64, {101}, Combine::add})) << rows;
    for (const int64_t outputs : {24, 53})
      EXPECT_TRUE(agrees({rows, 32, {outputs, outputs}, Combine::gate})) << rows;
  }
}

TEST_P(Linear, AnyNumberOfOutputs) {
  for (const int64_t outputs : {1, 2, 3, 5, 6, 9, 47, 48, 49, 4099}) {
    for (const int64_t rows : {1, 15, 66}) {
      EXPECT_TRUE(agrees({rows, 32, {outputs}, Combine::add})) << outputs << " " << rows;
    }
  }
}

TEST_P(Linear, EveryTypeWithNormAndBias) {
  for (const std::vector<DType>& types :
       std::vector<std::vector<DType>>{{DType::bf16},
                                       {DType::f16},
                                       {DType::f32},
                                       {DType::bf16, DType::f32},
                                       {DType::int8},
                                       {DType::int8, DType::f16}}) {
    for (const int64_t rows : {2, 29, 67}) {
      EXPECT_TRUE(agrees({rows, 128, {33, 7, 7}, Combine::concatenate, types, true}));
      EXPECT_TRUE(agrees({rows, 128, {70, 70}, Combine::gate, types, true}));
    }
  }
}

TEST_P(Linear, TheScaleCoversTheBiasAndNotWhatIsAddedTo) {
  for (const DType type : {DType::bf16, DType::int8}) {
    for (const int64_t rows : {2, 29, 67}) {
      EXPECT_TRUE(agrees({rows, 128, {33}, Combine::add, {type}, true, 0.3F}));
      EXPECT_TRUE(agrees({rows, 128, {33, 7}, Combine::concatenate, {type}, true, 0.3F}));
      EXPECT_TRUE(agrees({rows, 128, {70, 70}, Combine::gate, {type}, true, 0.3F}));
    }
  }
}

TEST_P(Linear, InputsOfAnySize) {
  for (const int64_t inputs : {1, 17, 100, 1000, 1056}) {
    for (const int64_t rows : {1, 26}) {
      EXPECT_TRUE(agrees({rows, inputs, {19}, Combine::concatenate})) << inputs << " " << rows;
    }
  }
}

TEST_P(Linear, FewRowsOfALongInput) {
  for (const DType type : {DType::bf16, DType::int8}) {
    for (const int64_t rows : {1, 9, 32, 64})
      EXPECT_TRUE(agrees({rows, 2576, {33, 7}, Combine::concatenate, {type}, true})) << rows;
  }
}

TEST_P(Linear, AnMlpWhoseFirstMatricesAreAStack) {
  for (const DType type : {DType::bf16, DType::f16, DType::int8}) {
    for (const auto& shape : {std::pair<int64_t, int64_t>{3, 80}, {3, 40}, {70, 80}, {70, 37}}) {
      const int64_t rows = shape.first, inner = shape.second;
      EXPECT_TRUE(matches_plain([&](Bench& bench) {
        constexpr int64_t kHidden = 48;
        Random random(rows);
        const auto matrix = [&](int64_t outputs) {
          return bench.tensor(type, outputs, exact_values(random, kHidden * inner, 0.12));
        };
        const std::vector<Weight> stack =
            bench->load_stack(std::array{matrix(inner), matrix(inner)});
        const std::array gate_up{Projection{stack[0]}, Projection{stack[1]}};
        const Norm norm{bench.weight(vector_type(type), 1, exact_values(random, kHidden, 1)),
                        1e-5F};
        const Rows hidden{bench.put(random.floats(rows * (kHidden + 4))), rows, kHidden + 4};
        bench->mlp({hidden,
                    norm,
                    gate_up,
                    {bench->load(matrix(kHidden))},
                    {bench.room<float>(rows * inner), rows, inner},
                    0.5F});
        return bench.get(hidden.data);
      })) << rows
          << " " << inner;
    }
  }
}

TEST_P(Linear, MoreRowsThanArePackedAtOnce) { EXPECT_TRUE(agrees({531, 32, {9}, Combine::add})); }

SFI_FOR_EVERY_DEVICE(Linear);

}  // namespace
}  // namespace sfi::test
