#include "model/families/decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "model/fp8_weights.h"
#include "model/generation_config.h"

namespace sfi {
namespace {

constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxHeadDim = 512;
constexpr int64_t kMaxWidth = 1 << 20;
// With this and kMaxExperts, a model's bytes fit in 63 bits, and an expert's outputs in one
// dimension of a GPU's grid.
constexpr int64_t kMaxExpertWidth = 1 << 16;

int read_int(const JsonField& config, const std::string& key, int64_t max) {
  return static_cast<int>(config.at(key).integer(1, max));
}

void check_architecture(const JsonField& config) {
  if (const auto architectures = config.find("architectures")) {
    for (const JsonField& name : architectures->elements()) {
      if (!name.string().ends_with("ForCausalLM")) name.reject_as_not("a causal language model");
    }
  }
  if (!config.boolean_or("is_causal", true))
    config.at("is_causal").reject_as_not("true, since a token can attend only to earlier ones");
  if (config.string_or("hidden_act", "silu") != "silu") {
    config.at("hidden_act").reject_as_not("silu, the only supported activation");
  }
  if (config.boolean_or("rope_interleaved", false)) {
    config.at("rope_interleaved").reject("is not supported");
  }
  if (const auto changes = config.find("per_layer_config"); changes && !changes->raw().empty())
    changes->reject("is not supported: all layers must take the config's own settings");
  if (const auto file = config.find("transformers_weights")) {
    file->reject(
        "is not supported: remove it, and name that file model.safetensors, or "
        "model.safetensors.index.json if it is an index");
  }
}

// Granite's configs say "attention". Where no types are listed, transformers' cache keeps only a
// window of any model that names one.
void check_full_attention(const JsonField& config, const FamilyDefaults& defaults,
                          int64_t max_context) {
  if (const auto layer_types = config.find("layer_types")) {
    for (const JsonField& type : layer_types->elements()) {
      if (type.string() == "full_attention" || type.string() == "attention") continue;
      type.reject_as_not(
          "full_attention (this family's sliding-window and Mamba layers are not supported)");
    }
    return;
  }
  for (const std::string key : {"sliding_window", "attention_chunk_size"}) {
    if (defaults.has_window_switch && key == "sliding_window") continue;
    if (config.integer_or(key, max_context, INT64_MIN, INT64_MAX) < max_context)
      config.at(key).reject("is set, and this family's sliding-window layers are not supported");
  }
}

HeadShape read_heads(const JsonField& config, int64_t hidden_size, const FamilyDefaults& defaults) {
  HeadShape heads;
  heads.num_heads = read_int(config, "num_attention_heads", kMaxHeads);
  heads.num_kv_heads = static_cast<int>(config.integer_or(
      "num_key_value_heads", defaults.num_kv_heads.value_or(heads.num_heads), 1, kMaxHeads));
  if (heads.num_heads % heads.num_kv_heads != 0) {
    config.at("num_key_value_heads").reject_as_not("a divisor of num_attention_heads");
  }
  const int64_t implied = defaults.head_dim.value_or(hidden_size / heads.num_heads);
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

void read_positions(const ConfigFile& config, const FamilyDefaults& defaults, ModelConfig& model) {
  const int64_t claimed = config.at("max_position_embeddings").integer(2, kMaxPositions);
  int64_t trained = claimed;
  if (const auto dual_chunk = config.find("dual_chunk_attention_config")) {
    trained = std::min(
        claimed, dual_chunk->at("original_max_position_embeddings").integer(2, kMaxPositions));
  }
  model.rotary = read_rotary(
      config, {model.heads.head_dim, trained, defaults.rope_theta, defaults.turned_share},
      config.rope_scaling);
  if (model.max_context() >= claimed) return;
  model.max_context_reason = fmt::format(
      "the context is capped at {} tokens: the checkpoint reaches {} only with dual chunk "
      "attention, which sfi does not implement",
      model.max_context(), claimed);
}

}  // namespace

ModelConfig read_decoder(const ConfigFile& config, const FamilyDefaults& defaults) {
  check_architecture(config);
  ModelConfig model;
  if (const auto quantization = config.find("quantization_config"))
    model.fp8 = read_quantization(*quantization);
  model.model_type = config.at("model_type").string();
  const int num_layers = read_int(config, "num_hidden_layers", kMaxLayers);
  model.hidden_size = read_int(config, "hidden_size", kMaxWidth);
  model.vocab_size = read_int(config, "vocab_size", kMaxVocabularySize);
  model.heads = read_heads(config, model.hidden_size, defaults);
  model.norm_epsilon = static_cast<float>(config.number_or("rms_norm_eps", 1e-6, 0, 1));
  model.tied_embeddings = config.boolean_or("tie_word_embeddings", defaults.tied_embeddings);
  read_positions(config, defaults, model);
  if (!defaults.has_other_mixers) check_full_attention(config, defaults, model.max_context());
  model.end_tokens = read_end_tokens(config);

  const bool bias = config.boolean_or("attention_bias", false);
  model.layers.assign(
      num_layers,
      {.attention = {.scale = model.heads.usual_scale(), .qkv_bias = bias, .output_bias = bias}});
  return model;
}

MlpSpec read_mlp(const ConfigFile& config, const std::string& width_key, bool bias) {
  return {read_int(config, width_key, kMaxWidth), bias};
}

ExpertSpec read_experts(const ConfigFile& config, const std::string& width_key, bool normalize) {
  read_int(config, "hidden_size", kMaxExpertWidth);
  const int num_experts = read_num_experts(config);
  return {num_experts,
          read_int(config, width_key, kMaxExpertWidth),
          {read_int(config, "num_experts_per_tok", num_experts), normalize}};
}

void read_mixers(const ConfigFile& config, Mixer other, int64_t interval, ModelConfig& model) {
  const std::string name = other == Mixer::window ? "sliding_attention" : "linear_attention";
  const std::optional<JsonField> types = config.find("layer_types");
  if (types && types->size() != model.layers.size())
    types->reject("must have an entry for each layer");
  for (int index = 0; index < model.num_layers(); ++index) {
    bool is_full = interval > 0 && (index + 1) % interval == 0;
    if (types) {
      const JsonField type = types->element(index);
      is_full = type.string() == "full_attention";
      if (!is_full && type.string() != name) type.reject_as_not("full_attention or " + name);
    }
    model.layers[index].mixer = is_full ? Mixer::full : other;
  }
}

void set_window(int64_t window, ModelConfig& model) {
  if (window >= model.max_context() && !model.window_rotary) {
    for (LayerSpec& layer : model.layers) layer.mixer = Mixer::full;
  }
  if (model.has_state()) model.window = static_cast<int32_t>(std::min(window, model.max_context()));
}

void refuse_sliding_window(const ConfigFile& config) {
  config.at("use_sliding_window")
      .reject("is set, and this family's sliding-window layers are not supported");
}

}  // namespace sfi
