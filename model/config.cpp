#include "model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/utf8.h"

namespace sfi {
namespace {

constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxHeadDim = 512;
constexpr int64_t kMaxWidth = 1 << 20;
// With these, a model's bytes fit in 63 bits, and an expert's outputs in one dimension of a GPU's
// grid.
constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxExpertWidth = 1 << 16;

int read_int(const JsonField& config, const std::string& key, int64_t max) {
  return static_cast<int>(config.at(key).integer(1, max));
}

void check_architecture(const JsonField& config, const std::string& type) {
  if (type != "llama" && type != "qwen2" && type != "qwen3" && type != "qwen3_moe") {
    config.at("model_type")
        .reject_as_not("a supported architecture (llama, qwen2, qwen3 or qwen3_moe)");
  }
  if (const auto architectures = config.find("architectures")) {
    for (const JsonField& name : architectures->elements()) {
      if (!name.string().ends_with("ForCausalLM")) name.reject_as_not("a causal language model");
    }
  }
  if (const auto quantization = config.find("quantization_config")) {
    quantization->reject(fmt::format(
        "says that the weights are quantised ({}), which is not supported: use the model's bf16, "
        "f16 or f32 checkpoint",
        excerpt(quantization->string_or("quant_method", "method not named"))));
  }
  if (config.string_or("hidden_act", "silu") != "silu") {
    config.at("hidden_act").reject_as_not("silu, the only supported activation");
  }
  if (config.boolean_or("rope_interleaved", false)) {
    config.at("rope_interleaved").reject("is not supported");
  }
}

void check_full_attention(const JsonField& config, const ModelConfig& model) {
  // qwen3_moe's window covers every layer, whatever the other settings say.
  if (model.model_type == "qwen3_moe" && config.boolean_or("use_sliding_window", false)) {
    config.at("use_sliding_window").reject("is set, and sliding-window models are not supported");
  }
  if (const auto layer_types = config.find("layer_types")) {
    for (const JsonField& type : layer_types->elements()) {
      if (type.string() != "full_attention") {
        type.reject_as_not("full_attention (sliding-window and hybrid models are not supported)");
      }
    }
  } else if (config.boolean_or("use_sliding_window", false) && config.find("sliding_window") &&
             config.integer_or("max_window_layers", 0, 0, INT64_MAX) < model.num_layers) {
    config.at("use_sliding_window").reject("is set, and sliding-window models are not supported");
  }
}

HeadShape read_heads(const JsonField& config, int64_t hidden_size, bool is_qwen3) {
  HeadShape heads;
  heads.num_heads = read_int(config, "num_attention_heads", kMaxHeads);
  heads.num_kv_heads =
      static_cast<int>(config.integer_or("num_key_value_heads", heads.num_heads, 1, kMaxHeads));
  if (heads.num_heads % heads.num_kv_heads != 0) {
    config.at("num_key_value_heads").reject_as_not("a divisor of num_attention_heads");
  }
  const int64_t implied = is_qwen3 ? 128 : hidden_size / heads.num_heads;
  const int64_t head_dim = config.integer_or("head_dim", implied, 2, kMaxHeadDim);
  if (head_dim < 2 || head_dim > kMaxHeadDim || head_dim % 2 != 0) {
    config.reject(fmt::format("gives a head size of {}: it must be even and at most {}", head_dim,
                              kMaxHeadDim));
  }
  heads.head_dim = static_cast<int>(head_dim);
  return heads;
}

// transformers 5 renamed the key.
int read_num_experts(const JsonField& config) {
  if (!config.find("num_local_experts")) return read_int(config, "num_experts", kMaxExperts);
  const int count = read_int(config, "num_local_experts", kMaxExperts);
  if (config.integer_or("num_experts", count, 1, kMaxExperts) != count) {
    config.at("num_experts").reject_as_not("the same as num_local_experts");
  }
  return count;
}

ExpertConfig read_experts(const JsonField& config, int num_layers) {
  ExpertConfig experts;
  experts.num_experts = read_num_experts(config);
  experts.intermediate_size = read_int(config, "moe_intermediate_size", kMaxExpertWidth);
  experts.routing = {read_int(config, "num_experts_per_tok", experts.num_experts),
                     config.boolean_or("norm_topk_prob", false)};
  const int64_t step = config.integer_or("decoder_sparse_step", 1, 1, kMaxLayers);
  for (int layer = 0; layer < num_layers; ++layer) {
    experts.in_layer.push_back((layer + 1) % step == 0);
  }
  if (const auto dense_layers = config.find("mlp_only_layers")) {
    for (const int32_t layer : dense_layers->integers(0, num_layers - 1)) {
      experts.in_layer[layer] = false;
    }
  }
  return experts;
}

void read_positions(const JsonField& config, const std::optional<JsonField>& scaling,
                    ModelConfig& model) {
  const int64_t claimed = config.at("max_position_embeddings").integer(2, kMaxPositions);
  int64_t trained = claimed;
  if (const auto dual_chunk = config.find("dual_chunk_attention_config")) {
    trained = std::min(
        claimed, dual_chunk->at("original_max_position_embeddings").integer(2, kMaxPositions));
  }
  model.rotary = read_rotary(config, model.heads.head_dim, trained, scaling);
  if (model.max_context() >= claimed) return;
  model.max_context_reason = fmt::format(
      "the context is capped at {} tokens: the checkpoint reaches {} only with dual chunk "
      "attention, which sfi does not implement",
      model.max_context(), claimed);
}

std::vector<Token> read_end_tokens(const JsonField& config) {
  const auto ids = config.find("eos_token_id");
  if (!ids) return {};
  if (ids->is_array()) return ids->integers(0, kMaxVocabularySize);
  return {static_cast<Token>(ids->integer(0, kMaxVocabularySize))};
}

}  // namespace

void check_kv_type(const HeadShape& heads, KvType type) {
  if (type == KvType::int8 && heads.head_dim % kInt8HeadMultiple != 0) {
    refuse("the model's head size is {}, and int8 KV takes multiples of {}: use --kv-dtype bf16",
           heads.head_dim, kInt8HeadMultiple);
  }
}

HeadShape with_kv_type(HeadShape heads, KvType type) {
  check_kv_type(heads, type);
  heads.kv_type = type;
  return heads;
}

ModelConfig read_model_config(const JsonField& config,
                              const std::optional<std::string>& rope_scaling) {
  const Json parsed = rope_scaling ? parse_json(*rope_scaling, "--rope-scaling") : Json();
  std::optional<JsonField> scaling;
  if (rope_scaling) scaling.emplace(parsed, "--rope-scaling");

  ModelConfig model;
  model.model_type = config.at("model_type").string();
  check_architecture(config, model.model_type);
  model.num_layers = read_int(config, "num_hidden_layers", kMaxLayers);
  check_full_attention(config, model);
  const bool has_experts = model.model_type == "qwen3_moe";
  model.hidden_size = read_int(config, "hidden_size", has_experts ? kMaxExpertWidth : kMaxWidth);
  model.intermediate_size = read_int(config, "intermediate_size", kMaxWidth);
  model.vocab_size = read_int(config, "vocab_size", kMaxVocabularySize);
  model.qk_norm = model.model_type.starts_with("qwen3");
  model.heads = read_heads(config, model.hidden_size, model.model_type == "qwen3");
  if (has_experts) model.experts = read_experts(config, model.num_layers);
  model.norm_epsilon = static_cast<float>(config.number_or("rms_norm_eps", 1e-6, 0, 1));
  model.tied_embeddings = config.boolean_or("tie_word_embeddings", false);

  const bool is_qwen2 = model.model_type == "qwen2";
  model.output_bias = !is_qwen2 && config.boolean_or("attention_bias", false);
  model.qkv_bias = is_qwen2 || model.output_bias;
  model.mlp_bias = model.model_type == "llama" && config.boolean_or("mlp_bias", false);

  read_positions(config, scaling, model);
  model.end_tokens = read_end_tokens(config);
  return model;
}

GenerationConfig read_generation_config(const JsonField& config) {
  GenerationConfig generation;
  generation.end_tokens = read_end_tokens(config);
  generation.temperature = config.number_or("temperature", generation.temperature, 0, 100);
  generation.top_p = config.number_or("top_p", generation.top_p, 0, 1);
  generation.top_k = config.integer_or("top_k", generation.top_k, -1, kMaxVocabularySize);
  generation.min_p = config.number_or("min_p", generation.min_p, 0, 1);
  generation.repetition_penalty =
      config.number_or("repetition_penalty", generation.repetition_penalty, 0.01, 100);
  return generation;
}

}  // namespace sfi
