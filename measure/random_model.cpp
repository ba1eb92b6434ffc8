#include "measure/random_model.h"

#include <cmath>
#include <numbers>

#include "common/random.h"

namespace sfi {
namespace {

constexpr int64_t kHidden = 96;
constexpr int64_t kInner = 160;
constexpr int64_t kVocabulary = 500;
constexpr int kNumExperts = 5;
constexpr int64_t kExpertInner = 96;
constexpr Routing kRouting{.num_chosen = 2, .normalize = true};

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

HostTensor RandomModel::matrix(int64_t outputs, int64_t inputs) {
  return tensor(outputs, inputs, 1 / std::sqrt(static_cast<double>(inputs)));
}

HostProjection RandomModel::projection(int64_t outputs, int64_t inputs) {
  return {matrix(outputs, inputs), tensor(1, outputs, 0.1)};
}

void RandomModel::add_experts() {
  config_.experts = {kNumExperts, kExpertInner, kRouting, std::vector<bool>(config_.num_layers)};
  config_.experts.in_layer[0] = true;
  weights_.experts_per_row = kRouting.num_chosen;
  HostLayer& layer = weights_.layers[0];
  layer.router = matrix(kNumExperts, kHidden);
  layer.mlps.resize(kNumExperts);
  for (HostMlp& expert : layer.mlps) {
    expert = {{matrix(kExpertInner, kHidden)},
              {matrix(kExpertInner, kHidden)},
              {matrix(kHidden, kExpertInner)}};
  }
}

RandomModel::RandomModel(const HeadShape& heads, int num_layers, bool has_experts)
    : config_{.num_layers = num_layers,
              .hidden_size = kHidden,
              .intermediate_size = kInner,
              .vocab_size = kVocabulary,
              .heads = heads,
              .norm_epsilon = 1e-6F,
              .rotary = {.max_positions = kMaxPositions}} {
  for (int i = 0; i < heads.head_dim; i += 2) {
    config_.rotary.frequencies.push_back(std::pow(1e4, -static_cast<double>(i) / heads.head_dim));
  }
  weights_.embedding = tensor(kVocabulary, kHidden, 1);
  weights_.final_norm = tensor(1, kHidden, 1);
  weights_.unembedding = projection(kVocabulary, kHidden).matrix;
  for (int layer = 0; layer < num_layers; ++layer) {
    weights_.layers.push_back({.attention_norm = tensor(1, kHidden, 1),
                               .query = projection(heads.query_size(), kHidden),
                               .key = projection(heads.key_size(), kHidden),
                               .value = projection(heads.key_size(), kHidden),
                               .output = projection(kHidden, heads.query_size()),
                               .query_norm = tensor(1, heads.head_dim, 1),
                               .key_norm = tensor(1, heads.head_dim, 1),
                               .mlp_norm = tensor(1, kHidden, 1),
                               .mlps = {{projection(kInner, kHidden), projection(kInner, kHidden),
                                         projection(kHidden, kInner)}}});
  }
  if (has_experts) add_experts();
}

}  // namespace sfi
