#include "worker/forward.h"

#include "model/key_factors.h"

namespace sfi {

Forward::Forward(Device& device, Group& group, const ModelConfig& config,
                 const HostWeights& weights, int64_t num_tokens)
    : device_(device),
      group_(group),
      config_(config),
      sampler_(device, group, config, num_tokens),
      scorer_(device, group, config, num_tokens),
      embedding_(device.load(weights.at(Role::embedding).values)),
      final_norm_(load_norm(weights.at(Role::final_norm))),
      unembedding_{config.tied_embeddings ? embedding_
                                          : device.load(weights.at(Role::unembedding).values)} {
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    layers_.push_back(load_layer(weights, layer));
    if (const auto& mlp = config.layers[layer].mlp)
      inner_size_ = std::max(inner_size_, mlp->inner_size);
  }
  frequencies_.assign(config.rotary.frequencies);
  if (config.heads.kv_type == KvType::int8) {
    std::vector<float> factors;
    for (int layer = 0; layer < config.num_layers(); ++layer)
      std::ranges::copy(key_factors(config.heads, weights, layer), std::back_inserter(factors));
    key_factors_.assign(factors);
  }
}

Norm Forward::load_norm(const HostWeight& scale) {
  return {device_.load(scale.values), config_.norm_epsilon};
}

Experts Forward::load_experts(const HostWeights& weights, int layer) {
  const auto stack = [&](Role role) {
    std::vector<HostTensor> matrices;
    for (const HostWeight& weight : weights.of_layer(layer)) {
      if (weight.spec.role == role) matrices.push_back(weight.values);
    }
    return device_.load_stack(matrices);
  };
  return {device_.load(weights.at(Role::router, layer).values), stack(Role::expert_gate),
          stack(Role::expert_up), stack(Role::expert_down)};
}

Forward::Layer Forward::load_layer(const HostWeights& weights, int layer) {
  const auto norm = [&](Role role) { return load_norm(weights.at(role, layer)); };
  // Matrices that multiply the same rows are loaded as a stack, so that one product can take all.
  const auto projections = [&](auto... roles) {
    const std::array tensors{weights.at(roles, layer).values...};
    const std::array biases{weights.at(roles, layer).bias...};
    const std::vector<Weight> matrices = device_.load_stack(tensors);
    std::array<Projection, sizeof...(roles)> loaded;
    for (size_t i = 0; i < loaded.size(); ++i) {
      loaded[i].matrix = matrices[i];
      if (const auto& bias = biases[i]) loaded[i].bias = device_.load(*bias);
    }
    return loaded;
  };
  const LayerSpec& spec = config_.layers[layer];
  Layer loaded{.attention_norm = norm(Role::attention_norm),
               .query_key_value = projections(Role::query, Role::key, Role::value),
               .output = projections(Role::output)[0],
               .mlp_norm = norm(Role::mlp_norm)};
  if (spec.attention.qk_norm) {
    loaded.query_norm = norm(Role::query_norm);
    loaded.key_norm = norm(Role::key_norm);
  }
  if (spec.mlp) loaded.mlp = Mlp{projections(Role::gate, Role::up), projections(Role::down)[0]};
  if (spec.experts) loaded.experts = load_experts(weights, layer);
  return loaded;
}

void Forward::prepare(const Input& input) {
  const int64_t num_rows = std::ssize(input.tokens);
  const int64_t num_own = std::ssize(input.positions);
  const int64_t num_samples = std::ssize(input.samples);
  const bool last_rows_sample =
      input.sample_rows.empty() || input.sample_rows.front() == num_rows - num_samples;
  const HeadShape& heads = config_.heads;
  turns_ = {{}, num_own, heads.head_dim};
  hidden_ = {{}, num_rows, config_.hidden_size};
  projected_ = {{}, num_own, heads.query_size() + 2 * heads.key_size()};
  inner_ = {{}, num_rows, inner_size_};
  logits_ = {{}, num_samples, config_.vocab_size};
  sampled_rows_ = {{}, last_rows_sample ? 0 : num_samples, config_.hidden_size};
  const std::array parts{&turns_, &hidden_, &projected_, &inner_, &logits_, &sampled_rows_};
  const auto room_for = [](const Rows* rows) { return round_up(rows->count * rows->stride, 64); };
  int64_t total = 0;
  for (const Rows* rows : parts) total += room_for(rows);
  DeviceSpan<float> rest = activations_.resize(total);
  for (Rows* rows : parts) {
    rows->data = rest.first(rows->count * rows->stride);
    rest = rest.subspan(room_for(rows));
  }
  own_rows_ = hidden_.slice(input.first_own_row, num_own);

  // Each row is copied as if its halves were a key and a value.
  std::vector<KvMove> moves(sampled_rows_.count);
  for (int64_t i = 0; i < sampled_rows_.count; ++i)
    moves[i] = {2 * hidden_.stride * input.sample_rows[i], 2 * hidden_.stride * i};
  sample_moves_.assign(moves);
  if (last_rows_sample) sampled_rows_ = hidden_.slice(num_rows - num_samples, num_samples);

  std::vector<Token> tokens = input.tokens;
  for (Token& token : tokens) {
    token -= config_.first_token;
    if (token >= config_.vocab_size) token = -1;
  }
  tokens_.assign(tokens);
  positions_.assign(input.positions);
  sampler_.prepare(input.samples, input.edits, input.masks);
}

void Forward::embed() {
  if (hidden_.count == 0) return;
  device_.embed({embedding_, tokens_.span(), hidden_, members_ * config_.embedding_scale});
  group_.average(hidden_.data);
  if (own_rows_.count == 0) return;
  device_.rotary({positions_.span(), frequencies_.span(), config_.rotary.magnitude, turns_.data});
}

void Forward::project(int layer) {
  if (own_rows_.count == 0) return;
  const Layer& weights = layers_[layer];
  device_.linear({own_rows_, &weights.attention_norm, weights.query_key_value, Combine::concatenate,
                  projected_});
}

void Forward::rotate(int layer, int64_t first_row, DeviceSpan<float> queries, const KvRows& kv,
                     DeviceSpan<const int64_t> kv_offsets) {
  const int64_t count = kv_offsets.size();
  if (count == 0) return;
  const Layer& weights = layers_[layer];
  const bool rotates = config_.layers[layer].attention.rotates;
  const int64_t num_factors = key_factors_.span().size() / config_.num_layers();
  device_.rotate({.heads = config_.heads,
                  .projected = projected_.slice(first_row, count),
                  .query_norm = weights.query_norm ? &*weights.query_norm : nullptr,
                  .key_norm = weights.key_norm ? &*weights.key_norm : nullptr,
                  .turns = turns_.slice(first_row, rotates ? count : 0).data,
                  .queries = queries.subspan(first_row * config_.heads.query_size(),
                                             count * config_.heads.query_size()),
                  .kv = kv,
                  .kv_offsets = kv_offsets,
                  .key_factors = key_factors_.span().subspan(layer * num_factors, num_factors)});
}

void Forward::finish_layer(int layer, DeviceSpan<float> partials) {
  if (hidden_.count == 0) return;
  const float scale = members_ * config_.layers[layer].residual_scale;
  if (own_rows_.count > 0) {
    const Rows attended{partials, own_rows_.count, partial_size(config_.heads)};
    device_.linear(
        {attended, nullptr, {&layers_[layer].output, 1}, Combine::add, own_rows_, scale});
  }
  group_.average(hidden_.data);
  feed_forward(layer, scale);
  group_.average(hidden_.data);
}

void Forward::feed_forward(int layer, float scale) {
  const Layer& weights = layers_[layer];
  const LayerSpec& spec = config_.layers[layer];
  const auto mix_experts = [&] {
    device_.mix_experts(
        {hidden_, weights.mlp_norm, *weights.experts, spec.experts->routing, scale});
  };
  if (!weights.mlp) {
    mix_experts();
    return;
  }
  const MlpArgs mlp{hidden_,           weights.mlp_norm, weights.mlp->gate_up,
                    weights.mlp->down, inner_,           scale};
  if (!weights.experts) {
    device_.mlp(mlp);
    return;
  }
  // The MLP reads the rows before the experts add to them.
  device_.linear(mlp.first_half());
  mix_experts();
  device_.linear(mlp.second_half());
}

void Forward::unembed(const Rows& rows, const Rows& logits) {
  device_.linear(
      {rows, &final_norm_, {&unembedding_, 1}, Combine::concatenate, logits, config_.logit_scale});
}

void Forward::sample() {
  if (logits_.count == 0) return;
  if (!sample_moves_.span().empty()) {
    const auto packed = [](const Rows& rows) {
      return KvRows::packed(rows.data.as<Bf16>(), rows.stride);
    };
    device_.copy_kv({hidden_.stride, packed(hidden_), packed(sampled_rows_), sample_moves_.span()});
  }
  unembed(sampled_rows_, logits_);
  sampler_.run(logits_);
}

std::vector<float> Forward::read_logits(int64_t index) {
  std::vector<float> whole;
  for (const auto& part : group_.tell_all(download(device_, logits_.slice(index, 1).data)))
    whole.insert(whole.end(), part.begin(), part.end());
  return whole;
}

std::vector<Sampled> Forward::score(int64_t first_row, std::span<const SampleRow> rows) {
  constexpr int64_t kRowsAtOnce = 64;
  std::vector<Sampled> all;
  for (int64_t done = 0; done < std::ssize(rows); done += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, std::ssize(rows) - done);
    const Rows logits{scored_logits_.resize(count * config_.vocab_size), count, config_.vocab_size};
    scorer_.prepare({rows.begin() + done, rows.begin() + done + count});
    unembed(hidden_.slice(first_row + done, count), logits);
    scorer_.run(logits);
    std::ranges::copy(scorer_.read(), std::back_inserter(all));
  }
  return all;
}

}  // namespace sfi
