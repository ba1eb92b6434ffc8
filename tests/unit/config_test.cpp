#include "model/config.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "model/families/families.h"
#include "tests/support/checks.h"

namespace sfi::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

ModelConfig read(const std::string& changes, const std::string& scaling = "") {
  Json config = Json::parse(R"({"model_type": "qwen2", "hidden_size": 256, "intermediate_size": 512,
      "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000,
      "max_position_embeddings": 32768})");
  config.update(Json::parse("{" + changes + "}"));
  if (scaling.empty()) return read_model_config({config, "config.json"});
  return read_model_config({config, "config.json"}, scaling);
}

std::string refusal_of(const std::string& changes, const std::string& scaling = "") {
  return refusal([&] { read(changes, scaling); });
}

TEST(Config, AnExplicitHeadSizeWins) {
  EXPECT_EQ(read("").heads.head_dim, 64);
  EXPECT_EQ(read(R"("head_dim": 128)").heads.head_dim, 128);
}

TEST(Config, EverySpellingOfTheRotarySettingsGivesTheSameFrequencies) {
  const Rotary old_style =
      read(R"("rope_theta": 3580165449, "rope_scaling": {"type": "linear", "factor": 4})").rotary;
  EXPECT_DOUBLE_EQ(old_style.frequencies.at(16), 1 / std::sqrt(3580165449.0) / 4);
  for (const char* spelling :
       {R"("rope_theta": 3580165449.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0})",
        R"("rope_scaling": null,
           "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 3580165449})"}) {
    EXPECT_EQ(read(spelling).rotary.frequencies, old_style.frequencies);
  }
}

TEST(Config, AnUnknownRotarySchemeIsRefusedByName) {
  EXPECT_THAT(refusal_of(R"("rope_scaling": {"rope_type": "longrope"})"), HasSubstr("longrope"));
  EXPECT_THAT(refusal_of("", R"({"type": "dynamic", "factor": 2})"),
              AllOf(HasSubstr("--rope-scaling"), HasSubstr("dynamic")));
  EXPECT_THAT(refusal_of("", R"({"factor": 2})"), HasSubstr("'rope_type' is required"));
}

TEST(Config, RopeScalingRaisesTheLimitAndKeepsTheBase) {
  const std::string base = R"("rope_parameters": {"rope_type": "default", "rope_theta": 1e6})";
  const ModelConfig scaled = read(base, R"({"rope_type": "yarn", "factor": 4})");
  EXPECT_EQ(scaled.max_context(), 131072);
  EXPECT_EQ(scaled.rotary.frequencies.at(1), read(base).rotary.frequencies.at(1));
  EXPECT_DOUBLE_EQ(scaled.rotary.frequencies.back(), read(base).rotary.frequencies.back() / 4);
  EXPECT_DOUBLE_EQ(scaled.rotary.magnitude, 1 + 0.1 * std::log(4));
}

TEST(Config, Llama3ScalingDoesNotRaiseTheStatedLimit) {
  EXPECT_EQ(read(R"("rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                 "high_freq_factor": 4, "original_max_position_embeddings": 8192})")
                .max_context(),
            32768);
}

TEST(Config, TheOriginalLengthMayStandAtTheTopLevel) {
  const std::string lengths =
      R"("max_position_embeddings": 4096, "original_max_position_embeddings": 1024)";
  const std::string yarn = R"({"rope_type": "yarn", "factor": 8})";
  const Rotary expected =
      read(R"("max_position_embeddings": 4096)",
           R"({"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 1024})")
          .rotary;
  for (const ModelConfig& config :
       {read(lengths, yarn), read(fmt::format(R"({}, "rope_scaling": {})", lengths, yarn))}) {
    EXPECT_EQ(config.max_context(), 8192);
    EXPECT_EQ(config.rotary.frequencies, expected.frequencies);
  }
}

TEST(Config, AnEmptyScalingLeavesTheParametersInForce) {
  EXPECT_EQ(read(R"("rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 2})")
                .max_context(),
            65536);
}

TEST(Config, KeysThatTransformersReadsOfAnyModelAreRefusedByName) {
  for (const auto& [key, value] : std::map<std::string, std::string>{
           {"is_causal", "false"},
           {"per_layer_config", R"({"1": {"intermediate_size": 64}})"},
           {"transformers_weights", R"("other.safetensors")"},
           {"sliding_window", "4096"},
           {"attention_chunk_size", "4096"},
           {"rope_parameters", R"({"full_attention": {"rope_theta": 1e6}})"}}) {
    EXPECT_THAT(refusal_of(fmt::format(R"("model_type": "llama", "{}": {})", key, value)),
                HasSubstr(key));
  }
  EXPECT_EQ(read(R"("model_type": "llama", "sliding_window": 32768)").max_context(), 32768);
}

TEST(Config, DualChunkAttentionCapsTheContextAndSaysWhy) {
  const ModelConfig config = read(R"("max_position_embeddings": 1010000,
      "dual_chunk_attention_config": {"chunk_size": 262144, "original_max_position_embeddings": 262144})");
  EXPECT_EQ(config.max_context(), 262144);
  EXPECT_THAT(config.max_context_reason, AllOf(HasSubstr("dual chunk"), HasSubstr("1010000")));
}

TEST(Config, ScalingStartsFromTheLengthWithoutDualChunkAttention) {
  const std::string dual = R"("max_position_embeddings": 1010000,
      "dual_chunk_attention_config": {"original_max_position_embeddings": 32768})";
  const std::string yarn = R"({"rope_type": "yarn", "factor": 2})";
  EXPECT_EQ(read(dual, yarn).max_context(), 65536);
  EXPECT_EQ(read(dual, yarn).rotary.frequencies, read("", yarn).rotary.frequencies);
}

TEST(Config, WhatCannotRunIsRefusedByName) {
  EXPECT_THAT(refusal_of(R"("model_type": "gemma4")"), HasSubstr("gemma4"));
  EXPECT_THAT(refusal_of(R"("model_type": "qwen2_moe")"), HasSubstr("qwen2_moe"));
  EXPECT_THAT(refusal_of(R"("architectures": ["Qwen2ForRewardModel"])"),
              HasSubstr("Qwen2ForRewardModel"));
  EXPECT_THAT(refusal_of(R"("quantization_config": {"quant_method": "gptq"})"),
              HasSubstr("quantised (gptq)"));
  EXPECT_THAT(
      refusal_of(R"("use_sliding_window": true, "sliding_window": 4096, "max_window_layers": 2)"),
      HasSubstr("sliding-window"));
  EXPECT_THAT(refusal_of(R"("layer_types": ["full_attention", "sliding_attention"])"),
              HasSubstr("sliding_attention"));
  EXPECT_THAT(refusal_of(R"("hidden_act": "gelu")"), HasSubstr("gelu"));
  EXPECT_THAT(refusal_of(R"("partial_rotary_factor": 0.5)"), HasSubstr("partial_rotary_factor"));
}

TEST(Config, AWindowThatIsSwitchedOffIsFine) {
  EXPECT_EQ(read(R"("use_sliding_window": false, "sliding_window": 4096)").max_context(), 32768);
}

TEST(Config, AbsurdSizesAreRefused) {
  EXPECT_THAT(refusal_of(R"("num_hidden_layers": 1000000000)"), HasSubstr("num_hidden_layers"));
  EXPECT_THAT(refusal_of(R"("num_attention_heads": 0)"), HasSubstr("num_attention_heads"));
  EXPECT_THAT(refusal_of(R"("num_key_value_heads": 3)"), HasSubstr("divisor"));
  EXPECT_THAT(refusal_of(R"("head_dim": 33)"), HasSubstr("even"));
  EXPECT_THAT(refusal_of(R"("vocab_size": "many")"), HasSubstr("vocab_size"));
}

}  // namespace
}  // namespace sfi::test
