// Models with experts: their config, their tensors, and all that counts or names their weights.
#include <fmt/ranges.h>

#include "coordinator/engine/engine.h"
#include "coordinator/jobs/stored_request.h"
#include "kvstore/kv_identity.h"
#include "measure/plan/bounds.h"
#include "measure/random_checkpoint.h"
#include "model/families/families.h"
#include "tests/support/checks.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

// Of the tiny model.
constexpr int64_t kAttentionWeights = 64 * 64 * (2 * 6 + 2 * 3);
constexpr int64_t kDenseMlpWeights = 3 * 64 * 96;
constexpr int64_t kExpertWeights = 3 * 64 * 32;
constexpr int64_t kRoutedWeights = 5 * 64 + 2 * kExpertWeights;

ModelConfig expert_config(const std::string& changes) {
  static const Json base = TinyCheckpoint(tiny_experts()).config;
  Json config = base;
  config.update(Json::parse("{" + changes + "}"));
  return read_model_config({config, "config.json"});
}

std::vector<bool> layers_with_experts(const std::string& changes) {
  std::vector<bool> found;
  for (const LayerSpec& layer : expert_config(changes).layers) {
    EXPECT_NE(layer.mlp.has_value(), layer.experts.has_value());
    found.push_back(layer.experts.has_value());
  }
  return found;
}

Digest identity_of(const Checkpoint& model) {
  return kv_identity(model.config(), model.weights(), 1);
}

TEST(ExpertModel, EitherNameGivesTheNumberOfExperts) {
  EXPECT_EQ(expert_config("").experts()->num_experts, 5);
  EXPECT_EQ(expert_config(R"("num_experts": null, "num_local_experts": 7)").experts()->num_experts,
            7);
}

TEST(ExpertModel, TheStepAndTheListSayWhichLayersHaveExperts) {
  EXPECT_THAT(layers_with_experts(""), ElementsAre(true, true));
  EXPECT_THAT(layers_with_experts(
                  R"("num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3])"),
              ElementsAre(false, true, false, false, false, true));
}

TEST(ExpertModel, AnImpliedHeadSizeIsNotQwen3s) {
  EXPECT_EQ(expert_config(R"("head_dim": null, "hidden_size": 192)").heads.head_dim, 32);
}

TEST(ExpertModel, ABadSettingIsRefusedByName) {
  for (const auto& [key, values] : std::map<std::string, std::vector<std::string>>{
           {"num_experts", {"null", "0", "1025", "\"many\""}},
           {"num_local_experts", {"6", "1000000000"}},
           {"num_experts_per_tok", {"null", "0", "6"}},
           {"moe_intermediate_size", {"null", "-1", "65537"}},
           {"hidden_size", {"65537"}},
           {"norm_topk_prob", {"\"yes\""}},
           {"decoder_sparse_step", {"0"}},
           {"mlp_only_layers", {"[2]", "[-1]", "1"}},
           {"use_sliding_window", {"true"}}}) {
    for (const std::string& value : values) {
      const std::string change = fmt::format("\"{}\": {}", key, value);
      EXPECT_THAT(refusal([&] { expert_config(change); }), HasSubstr(key)) << change;
    }
  }
}

TEST(ExpertModel, ABadTensorIsRefusedByName) {
  const auto refusal_after = [](const auto& change) {
    TinyCheckpoint files(tiny_experts());
    change(files);
    files.save();
    return refusal([&] { files.load(); });
  };
  const std::string name = "model.layers.1.mlp.experts.4.up_proj.weight";
  EXPECT_THAT(refusal_after([&](TinyCheckpoint& files) { files.header.erase(name); }),
              AllOf(HasSubstr(name), HasSubstr("missing")));
  EXPECT_THAT(refusal_after([&](TinyCheckpoint& files) { files.header[name]["dtype"] = "F16"; }),
              HasSubstr(name + " differ in type"));
  EXPECT_THAT(refusal_after([](TinyCheckpoint& files) { files.config["num_experts"] = 4; }),
              HasSubstr("mlp.gate.weight has shape [5, 64]"));
}

TEST(ExpertModel, AStepCountsTheChosenExpertsAndMemoryCountsAll) {
  const Checkpoint model = TinyCheckpoint(tiny_experts({{"mlp_only_layers", {1}}})).load();
  const ParameterCounts counts = ParameterCounts::of(model.config());
  EXPECT_EQ(counts.layers, 2 * kAttentionWeights + kRoutedWeights + kDenseMlpWeights);
  EXPECT_EQ(counts.last_layer, kAttentionWeights + kDenseMlpWeights);
  EXPECT_EQ(counts.unchosen, 3 * kExpertWeights);
  const HostWeights& weights = model.weights();
  EXPECT_EQ(weights.bytes_per_step(), 2 * counts.per_step());
  EXPECT_EQ(weights.total_bytes(), 2 * (counts.per_step() + counts.unchosen + counts.table));
}

TEST(ExpertModel, ThePlanCountsOnlyWhatCannotBeAvoided) {
  const ModelOutline model{expert_config(R"("mlp_only_layers": [1])")};
  Hardware hardware = HardwareChoice().resolve();
  const Workload work{.context = 1};
  const auto speed = [&] {
    return Bounds(model, hardware, work, 1).engine(Mode::dense, {.device = 8});
  };
  const double kv_bytes = 2 * 2 * 3 * 64 * 2;
  EXPECT_DOUBLE_EQ(
      speed().token.seconds * hardware.memory_bandwidth,
      2 * (2 * kAttentionWeights + kRoutedWeights + kDenseMlpWeights + 257 * 64) + kv_bytes);
  // Of the last layer, which here is the larger, a prefill needs only keys and values.
  hardware.peak = 1;
  EXPECT_DOUBLE_EQ(speed().prefill.seconds,
                   2 * (kAttentionWeights + kRoutedWeights + 2 * 64 * 3 * 64) + 4 * 6 * 64);
}

TEST(ExpertModel, TheSchedulerExpectsMoreRowsToReadMoreExperts) {
  const ModelConfig config = expert_config("");
  const int64_t step_bytes = 2 * ParameterCounts::of(config).per_step();
  const StepCost cost(ModelCost::of(config, RandomCheckpoint(config, true).open()->weights()));
  const auto bytes = [&](int64_t rows) {
    return cost.without_unchosen(cost.weights(), rows).bytes;
  };
  const auto least = static_cast<double>(step_bytes);
  const double unchosen = 2 * 2 * 3 * kExpertWeights;
  EXPECT_DOUBLE_EQ(bytes(1), least);
  EXPECT_DOUBLE_EQ(bytes(2), least + 0.4 * unchosen);
  EXPECT_DOUBLE_EQ(bytes(500), least + unchosen);
}

TEST(ExpertModel, TheSchedulerExpectsInt8WeightsToBeAboutHalfTheBytes) {
  const Checkpoint model = TinyCheckpoint(tiny_experts()).load();
  const auto cost_of = [&](const HostWeights& weights) {
    EngineSettings settings;
    settings.fit_to(model.config(), weights, 1, {.device = 8});
    return settings.scheduler.cost;
  };
  const ModelCost stored = cost_of(model.weights());
  const ModelCost int8 = cost_of(model.own_weights({.type = WeightType::int8}).weights());
  EXPECT_NEAR(int8.weight_bytes / stored.weight_bytes, 0.55, 0.05);  // each row has a scale too
  EXPECT_NEAR(int8.unchosen_bytes / stored.unchosen_bytes, 0.55, 0.05);
}

TEST(ExpertModel, StoredPagesFollowTheRoutingAndEveryTensorOfTheExperts) {
  TinyCheckpoint files(tiny_experts({{"num_experts", 3}}));
  const Digest plain = identity_of(files.load());
  for (const auto& [name, tensor] : files.header.items()) {
    if (name.find(".mlp.") == std::string::npos) continue;
    char& last = files.data[tensor["data_offsets"][1].get<size_t>() - 1];
    last ^= 1;
    files.save();
    EXPECT_NE(identity_of(files.load()), plain) << name;
    last ^= 1;
  }
  files.save();
  ASSERT_EQ(identity_of(files.load()), plain);
  for (const Json& change : {Json{{"num_experts", 3}, {"num_experts_per_tok", 1}},
                             Json{{"num_experts", 3}, {"norm_topk_prob", true}}}) {
    EXPECT_NE(identity_of(TinyCheckpoint(tiny_experts(change)).load()), plain) << change;
  }
}

// Stored pages and stored jobs are found by these.
TEST(ExpertModel, AModelWithoutExpertsKeepsItsNames) {
  EXPECT_EQ(fmt::format("{:02x}", fmt::join(identity_of(tiny_model()), "")),
            "231b7c5d0df4612a16ec1856e758f3d16b520e81cd855eb1055812faf9846613");
  EXPECT_EQ(model_fingerprint(tiny_model()).sampled,
            "0730d991ea949edbb19e418d0bce40907bfd27e84a3abdeb3279fc3ac11ace67");
}

}  // namespace
}  // namespace sfi::test
