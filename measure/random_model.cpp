#include "measure/random_model.h"

#include <cmath>
#include <numbers>

#include "common/random.h"
#include "common/sizes.h"

namespace sfi {
namespace {

constexpr int64_t kHidden = 96;
constexpr int64_t kInner = 160;
constexpr int64_t kVocabulary = 500;
constexpr int kNumExperts = 5;
constexpr int64_t kExpertInner = 96;
constexpr Routing kRouting{.num_chosen = 2, .normalize = true};

void add_window(ModelConfig& config) {
  config.layers[0].mixer = Mixer::window;
  config.window = 21;
  config.query_growth = {0.1F, 100};
  for (LayerSpec& layer : config.layers)
    layer.norms_outputs = layer.mlp.value().is_gelu = !layer.experts;
  std::optional<ExpertSpec>& experts = config.layers[0].experts;
  if (!experts) return;
  experts->gating = {1.7F, 1.25F, 1};
  experts->bias = true;
  for (LayerSpec& layer : config.layers) layer.attention.has_sinks = true;
}

void add_delta_layer(ModelConfig& config) {
  config.layers[0].mixer = Mixer::delta;
  config.delta = {config.heads.num_kv_heads, 2, config.heads.head_dim > 64 ? 128 : 64, 32, 4};
  config.rotary.frequencies.resize(std::min<size_t>(config.rotary.frequencies.size(), 32));
  for (LayerSpec& layer : config.layers) {
    layer.attention.rotates = layer.attention.is_gated = true;
    layer.mlp.value().is_weighed = layer.experts.has_value();
  }
}

}  // namespace

std::vector<Bf16> random_bf16(int64_t count, double spread, uint64_t seed) {
  std::vector<Bf16> values(count);
  const uint64_t key = random_bits(seed, 0);
  for (int64_t i = 0; i < count; ++i) {
    values[i] =
        to_bf16(static_cast<float>((2 * random_unit(key, i) - 1) * std::numbers::sqrt3 * spread));
  }
  return values;
}

std::vector<float> random_floats(int64_t count, double spread, uint64_t seed) {
  std::vector<float> values;
  values.reserve(count);
  for (const Bf16 value : random_bf16(count, spread, seed)) values.push_back(to_float(value));
  return values;
}

std::vector<std::byte> random_bytes(int64_t count, uint8_t least, uint8_t mask, uint64_t seed) {
  std::vector<std::byte> bytes(count);
  for (int64_t i = 0; i < count; ++i)
    bytes[i] = static_cast<std::byte>(least + (random_bits(seed, i) & mask));
  return bytes;
}

std::vector<Token> random_prompt(int64_t length, uint64_t seed, int64_t num_tokens) {
  std::vector<Token> prompt(length);
  for (int64_t i = 0; i < length; ++i)
    prompt[i] = static_cast<Token>(random_bits(seed, i) % num_tokens);
  return prompt;
}

HostTensor RandomModel::tensor(int64_t rows, int64_t columns, double spread) {
  values_.push_back(random_bf16(rows * columns, spread, values_.size()));
  return {DType::bf16, rows, columns, std::as_bytes(std::span(values_.back()))};
}

std::span<const std::byte> RandomModel::bytes(int64_t count, uint8_t least, uint8_t mask) {
  return bytes_.emplace_back(random_bytes(count, least, mask, bytes_.size() + 1));
}

RandomModel::RandomModel(const HeadShape& heads, int num_layers, bool has_experts, int group_size,
                         Mixer first_mixer)
    : config_{.hidden_size = kHidden,
              .vocab_size = kVocabulary * group_size,
              .heads = heads,
              .norm_epsilon = 1e-6F,
              .embedding_scale = 1.5F,
              .logit_scale = 0.75F,
              .rotary = {.max_positions = kMaxPositions}} {
  for (int i = 0; i < heads.head_dim; i += 2) {
    config_.rotary.frequencies.push_back(std::pow(1e4, -static_cast<double>(i) / heads.head_dim));
  }
  for (int layer = 0; layer < num_layers; ++layer) {
    config_.layers.push_back({.attention = {.scale = 0.9F * heads.usual_scale(),
                                            .rotates = layer != 1,
                                            .qk_norm = true,
                                            .qkv_bias = true,
                                            .output_bias = true},
                              .mlp = MlpSpec{kInner * group_size, true},
                              .residual_scale = 0.8F});
  }
  if (has_experts) config_.layers[0].experts = {kNumExperts, kExpertInner * group_size, kRouting};
  if (first_mixer == Mixer::window) add_window(config_);
  if (first_mixer == Mixer::delta) add_delta_layer(config_);
  for (const TensorSpec& spec : list_tensors(config_)) {
    const bool is_multiplied = !spec.is_vector() && spec.role != Role::embedding;
    const double spread = is_multiplied ? 1 / std::sqrt(static_cast<double>(spec.columns)) : 1;
    weights_.tensors.push_back({spec, tensor(spec.rows, spec.columns, spread)});
    if (spec.has_bias) weights_.tensors.back().bias = tensor(1, spec.rows, 0.1);
  }
}

void RandomModel::store_in_fp8() {
  constexpr Fp8Blocks kBlocks{16, 64};
  for (auto& [spec, values, bias, scales, interleaving] : weights_.tensors) {
    if (!spec.is_projection()) continue;
    // Magnitudes below 2, subnormal ones among them.
    values = {DType::fp8, spec.rows, spec.columns, bytes(spec.size(), 0, 0xBF)};
    scales = {tensor(ceil_div(spec.rows, kBlocks.rows), ceil_div(spec.columns, kBlocks.columns),
                     1.5 / std::sqrt(static_cast<double>(spec.columns))),
              kBlocks.rows, kBlocks.columns, 0, kBlocks.scale_shift()};
  }
}

void RandomModel::store_in_mxfp4() {
  for (auto& [spec, values, bias, scales, interleaving] : weights_.tensors) {
    if (!spec.expert) continue;
    values = {DType::mxfp4, spec.rows, spec.columns, bytes(spec.size() / 2, 0, 0xFF)};
    const int64_t width = spec.columns / kFp4Block;
    scales = StoredScales{{DType::int8, spec.rows, width, bytes(spec.rows * width, 119, 3)}};
    interleaving.emplace();
  }
}

}  // namespace sfi
