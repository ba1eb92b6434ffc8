#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

struct Mix {
  int64_t rows, hidden, inner;
  int num_experts;
  Routing routing{2, true};
  DType type = DType::bf16;
  DType router_type = DType::bf16;
  float scale = 1;
  bool is_like_gpt_oss = false;  // with biases, and a clamp that often bites
};

std::vector<Projection> without_biases(const std::vector<Weight>& matrices) {
  std::vector<Projection> projections(matrices.size());
  for (size_t i = 0; i < matrices.size(); ++i) projections[i].matrix = matrices[i];
  return projections;
}

// Rows are padded, and the padding must come back untouched.
class MixedLayer {
 public:
  MixedLayer(Bench& bench, const Mix& mix) : bench_(bench), mix_(mix) {
    experts = {
        {bench.weight(mix.router_type, mix.num_experts, matrix(mix.num_experts, mix.hidden))},
        stack(mix.inner, mix.hidden),
        stack(mix.inner, mix.hidden),
        stack(mix.hidden, mix.inner)};
    norm_ = {bench.weight(vector_type(mix.type), 1, exact_values(random_, mix.hidden, 1)), 1e-5F};
    values = random_.floats(mix.rows * stride(), 0.7);
    if (!mix.is_like_gpt_oss) return;
    experts.gating = {1.702F, 0.8F, 1};
    experts.router.bias = bench.weight(DType::f32, 1, exact_values(random_, mix.num_experts, 1));
    for (auto* projections : {&experts.gates, &experts.ups, &experts.downs})
      add_biases(*projections);
  }

  int64_t stride() const { return mix_.hidden + 3; }

  // Every logit is then 0, and every row chooses the first experts.
  void tie_all() {
    experts.router.matrix = bench_.weight(mix_.router_type, mix_.num_experts,
                                          std::vector<float>(mix_.num_experts * mix_.hidden));
  }

  std::vector<float> run() {
    const Rows rows{bench_.put(values), mix_.rows, stride()};
    bench_->mix_experts({rows, norm_, experts, mix_.routing, mix_.scale});
    return bench_.get(rows.data);
  }

  Experts experts;
  std::vector<float> values;

 private:
  std::vector<float> matrix(int64_t outputs, int64_t inputs) {
    return exact_values(random_, outputs * inputs, 1 / std::sqrt(static_cast<double>(inputs)));
  }

  void add_biases(std::vector<Projection>& projections) {
    std::vector<HostTensor> tensors(projections.size());
    for (HostTensor& tensor : tensors)
      tensor =
          bench_.tensor(DType::bf16, 1, exact_values(random_, projections[0].matrix.rows, 0.5));
    for (size_t i = 0; const Weight& bias : bench_->load_stack(tensors))
      projections[i++].bias = bias;
  }

  std::vector<Projection> stack(int64_t outputs, int64_t inputs) {
    std::vector<HostTensor> tensors(mix_.num_experts);
    for (HostTensor& tensor : tensors)
      tensor = bench_.tensor(mix_.type, outputs, matrix(outputs, inputs));
    return without_biases(bench_->load_stack(tensors));
  }

  Bench& bench_;
  Mix mix_;
  Random random_{static_cast<uint64_t>(mix_.rows * 1000 + mix_.hidden)};
  Norm norm_;
};

class MixExperts : public DeviceTest {
 protected:
  testing::AssertionResult agrees(const Mix& mix) {
    return matches_plain([&](Bench& bench) { return MixedLayer(bench, mix).run(); });
  }
};

TEST(PlainExperts, GiveAMixWorkedByHand) {
  Bench bench(plain_device_kind());
  const auto stack = [&](const std::vector<float>& values) {
    std::vector<HostTensor> tensors;
    tensors.reserve(values.size());
    for (const float value : values) tensors.push_back(bench.tensor(DType::f32, 1, {value}));
    return without_biases(bench->load_stack(tensors));
  };
  // The normed row is 1, silu(32) is 32, and the experts' odds are 1 : 4 : 3.
  const Experts experts{{bench.weight(DType::f32, 3, {0, std::log(4.0F), std::log(3.0F)})},
                        stack({32, 32, 32}),
                        stack({1, 2, 3}),
                        stack({1, 0.5, -0.25})};
  const Norm norm{bench.weight(DType::f32, 1, {1}), 0};
  for (const bool normalize : {false, true}) {
    const Rows row{bench.put<float>({5}), 1, 1};
    bench->mix_experts({row, norm, experts, {2, normalize}, 0.5F});
    EXPECT_NEAR(bench.get(row.data)[0], 5 + 0.5 * (4.0 * 32 - 3.0 * 24) / (normalize ? 7 : 8),
                1e-5);
  }
}

TEST_P(MixExperts, AnyNumberOfRows) {
  for (const int64_t rows : {1, 2, 5, 8, 9, 17, 37, 163}) {
    EXPECT_TRUE(agrees({rows, 96, 32, 7, {3, true}})) << rows;
  }
}

TEST_P(MixExperts, EveryTypeWithAndWithoutNormalizing) {
  for (const DType type : {DType::bf16, DType::f16, DType::f32}) {
    for (const int64_t rows : {3, 29}) {
      EXPECT_TRUE(agrees({rows, 64, 96, 5, {2, false}, type, type}));
      EXPECT_TRUE(agrees({rows, 64, 96, 5, {2, true}, type, DType::f32}));
    }
  }
}

TEST_P(MixExperts, TheScaleMultipliesOnlyTheirSum) {
  for (const int64_t rows : {3, 29}) {
    EXPECT_TRUE(agrees({.rows = rows, .hidden = 64, .inner = 32, .num_experts = 5, .scale = 0.3F}));
  }
}

TEST_P(MixExperts, MatricesOfAnySize) {
  for (const auto& [hidden, inner] :
       {std::pair{8, 8}, {17, 37}, {72, 13}, {37, 24}, {136, 72}, {264, 200}}) {
    for (const int64_t rows : {1, 19}) {
      EXPECT_TRUE(agrees({rows, hidden, inner, 3})) << hidden << " " << inner << " " << rows;
    }
  }
}

TEST_P(MixExperts, AnyNumberOfExpertsAndOfChoices) {
  for (const auto& [num_experts, num_chosen] :
       {std::pair{1, 1}, {3, 3}, {17, 1}, {37, 35}, {130, 8}}) {
    for (const int64_t rows : {1, 11}) {
      EXPECT_TRUE(agrees({rows, 32, 16, num_experts, {num_chosen, rows == 1}}))
          << num_experts << " " << rows;
    }
  }
}

// The largest count is more than a GPU's blocks, or the CPU's panels, take in one pass.
TEST_P(MixExperts, TiesGoToTheFirstExpertsAndTheOthersAreNotNeeded) {
  for (const int64_t rows : {2, 64, 65, 531}) {
    EXPECT_TRUE(matches_plain([&](Bench& bench) {
      MixedLayer layer(bench, {rows, 32, 32, 6});
      layer.tie_all();
      for (auto* stack : {&layer.experts.gates, &layer.experts.ups, &layer.experts.downs}) {
        for (Projection& unused : std::span(*stack).subspan(2)) unused.matrix.data = nullptr;
      }
      return layer.run();
    })) << rows;
  }
}

TEST_P(MixExperts, RowsThatAreNotFiniteLeaveTheOthersAlone) {
  const std::vector<float> garbage{NAN,
                                   -NAN,
                                   std::bit_cast<float>(0x7FFFFFFFU),
                                   std::bit_cast<float>(0xFFFFFFFFU),
                                   INFINITY,
                                   -INFINITY,
                                   3e38F};
  for (const int64_t rows : {8, 21}) {
    EXPECT_TRUE(matches_plain([&](Bench& bench) {
      MixedLayer layer(bench, {rows, 32, 32, 37, {5, true}});
      for (int64_t row = 0; row < std::ssize(garbage); ++row) {
        std::fill_n(layer.values.begin() + row * layer.stride(), layer.stride(), garbage[row]);
      }
      std::vector<float> result = layer.run();
      result.erase(result.begin(), result.begin() + std::ssize(garbage) * layer.stride());
      return result;
    })) << rows;
  }
}

TEST_P(MixExperts, AnyNumberOfThreadsGivesTheSameBits) {
  const auto on_threads = [&](int num_threads, int64_t rows) {
    Bench bench({.make = [&](int) { return GetParam().make(num_threads); }});
    return MixedLayer(bench, {rows, 64, 96, 12, {6, true}}).run();
  };
  for (const int64_t rows : {1, 30}) {
    const std::vector<float> alone = on_threads(1, rows);
    for (const int num_threads : {2, 5}) EXPECT_EQ(on_threads(num_threads, rows), alone);
  }
}

TEST_P(MixExperts, Fp8) {
  for (const int64_t rows : {1, 20}) {
    EXPECT_TRUE(agrees({rows, 160, 136, 3, {2, true}, DType::fp8})) << rows;
    EXPECT_TRUE(agrees({rows, 133, 19, 3, {2, false}, DType::fp8})) << rows;
  }
}

TEST_P(MixExperts, BiasesAndAClampedGate) {
  for (const DType type : {DType::bf16, DType::int8}) {
    for (const int64_t rows : {1, 30}) {
      EXPECT_TRUE(agrees({.rows = rows,
                          .hidden = 72,
                          .inner = rows == 1 ? 19 : 40,
                          .num_experts = 5,
                          .type = type,
                          .is_like_gpt_oss = true}))
          << rows;
    }
  }
}

// The widest rows are staged in several parts, which start inside blocks.
TEST_P(MixExperts, Mxfp4) {
  for (const auto& [rows, hidden] : {std::pair{1, 288}, {2, 32}, {5, 96}, {8, 64}, {30, 1440}}) {
    EXPECT_TRUE(agrees({.rows = rows,
                        .hidden = hidden,
                        .inner = 96,
                        .num_experts = 3,
                        .type = DType::mxfp4,
                        .is_like_gpt_oss = rows != 8}))
        << rows;
  }
}

TEST_P(MixExperts, Int8) {
  for (const int64_t rows : {1, 5, 70}) {
    EXPECT_TRUE(agrees({rows, 96, 72, 5, {2, true}, DType::int8})) << rows;
    EXPECT_TRUE(agrees({rows, 37, 19, 3, {2, false}, DType::int8})) << rows;
  }
}

SFI_FOR_EVERY_DEVICE(MixExperts);

}  // namespace
}  // namespace sfi::test
