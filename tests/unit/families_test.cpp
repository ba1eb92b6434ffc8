// What each family makes of a config. The Python tests hold their results to transformers.
#include "model/families/families.h"

#include "kvstore/kv_identity.h"
#include "tests/support/checks.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

using testing::HasSubstr;

constexpr const char* kHybridKeys =
    R"({"model_type": "granitemoehybrid", "layer_types": ["attention", "full_attention"],
        "num_local_experts": 0, "shared_intermediate_size": 32})";

ModelConfig family_config(const char* family_keys, const char* changes = "{}") {
  static const Json base = TinyCheckpoint().config;
  Json config = base;
  config.update(Json::parse(family_keys));
  config.update(Json::parse(changes));
  return read_model_config({config, "config.json"});
}

TEST(Granite, AnAbsentAttentionMultiplierIsOneAndNotTheUsualScale) {
  EXPECT_EQ(family_config(R"({"model_type": "granite"})").layers[1].attention.scale, 1);
}

TEST(Granite, AHybridRotatesOnlyIfItSaysSo) {
  EXPECT_FALSE(family_config(kHybridKeys).layers[0].attention.rotates);
  EXPECT_TRUE(family_config(kHybridKeys, R"({"position_embedding_type": "rope"})")
                  .layers[0]
                  .attention.rotates);
}

TEST(Granite, MambaLayersAreRefusedByName) {
  for (const char* change :
       {R"({"layer_types": ["attention", "mamba"]})",
        R"({"layer_types": ["linear_attention", "attention"]})", R"({"layer_types": null})"}) {
    EXPECT_THAT(refusal([&] { family_config(kHybridKeys, change); }),
                testing::AllOf(HasSubstr("Mamba"), HasSubstr("layer_types")));
  }
}

TEST(Granite, EachMultiplierThatChangesTheKvRenamesItsPages) {
  const auto identity = [](const char* key) {
    const Checkpoint model = TinyCheckpoint(Json{{"model_type", "granite"}, {key, 0.5}}).load();
    return kv_identity(model.config(), model.weights(), 1);
  };
  const Digest plain = identity("unread");
  for (const char* key : {"embedding_multiplier", "attention_multiplier", "residual_multiplier"})
    EXPECT_NE(identity(key), plain) << key;
  EXPECT_EQ(identity("logits_scaling"), plain);
}

TEST(Families, ALayerThatDoesNotRotateRenamesThePages) {
  ModelConfig config = tiny_model().config();
  const Digest plain = kv_identity(config, tiny_model().weights(), 1);
  config.layers[1].attention.rotates = false;
  EXPECT_NE(kv_identity(config, tiny_model().weights(), 1), plain);
}

}  // namespace
}  // namespace sfi::test
