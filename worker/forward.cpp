#include "worker/forward.h"

#include <array>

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
      final_norm_{device.load(weights.at(Role::final_norm).values), config.norm_epsilon},
      unembedding_{config.tied_embeddings ? embedding_
                                          : device.load(weights.at(Role::unembedding).values)} {
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    const LayerSpec& spec = config.layers[layer];
    layers_.push_back(LayerWeights::load(device, config, weights, layer));
    projected_size_ = std::max(projected_size_, config.projected_size(layer));
    if (spec.mlp)
      inner_size_ = std::max(inner_size_, (spec.mlp->is_gelu ? 2 : 1) * spec.mlp->inner_size);
    if (spec.norms_outputs) branch_size_ = config.hidden_size;
  }
  frequencies_.assign(config.rotary.frequencies);
  if (config.heads.kv_type == KvType::int8) {
    std::vector<float> factors;
    for (int layer = 0; layer < config.num_layers(); ++layer) {
      if (config.layers[layer].mixer != Mixer::delta)
        std::ranges::copy(key_factors(config.heads, weights, layer), std::back_inserter(factors));
      factors.resize((layer + 1) * config.heads.key_size() / 2);
    }
    key_factors_.assign(factors);
  }
}

void Forward::prepare(const Input& input) {
  const int64_t num_rows = std::ssize(input.tokens);
  const int64_t num_own = std::ssize(input.positions);
  const int64_t num_samples = std::ssize(input.samples);
  const bool last_rows_sample =
      input.sample_rows.empty() || input.sample_rows.front() == num_rows - num_samples;
  turns_ = {{}, num_own, 2 * frequencies_.span().size()};
  hidden_ = {{}, num_rows, config_.hidden_size};
  projected_ = {{}, num_own, projected_size_};
  inner_ = {{}, num_rows, inner_size_};
  branch_ = {{}, num_rows, branch_size_};
  mlp_weights_ = {{}, num_rows, 1};
  logits_ = {{}, num_samples, config_.vocab_size};
  sampled_rows_ = {{}, last_rows_sample ? 0 : num_samples, config_.hidden_size};
  const std::array parts{&turns_,  &hidden_,      &projected_, &inner_,
                         &branch_, &mlp_weights_, &logits_,    &sampled_rows_};
  const auto room_for = [](const Rows* rows) { return round_up(rows->count * rows->stride, 64); };
  int64_t total = 0;
  for (const Rows* rows : parts) total += room_for(rows);
  DeviceSpan<float> rest = activations_.resize(total);
  for (Rows* rows : parts) {
    rows->data = rest.first(rows->count * rows->stride);
    rest = rest.subspan(room_for(rows));
  }
  first_own_row_ = input.first_own_row;
  own_rows_ = hidden_.slice(first_own_row_, num_own);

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
  if (const auto size = static_cast<int32_t>(branch_size_); size > 0)
    clearing_.assign(
        {{.width = size, .num_rows = static_cast<int32_t>(num_rows), .to_stride = size}});
  positions_.assign(input.positions);
  sampler_.prepare(input.samples, input.edits, input.masks);
}

void Forward::embed() {
  if (hidden_.count == 0) return;
  device_.embed({embedding_, tokens_.span(), hidden_, members_ * config_.embedding_scale});
  group_.average(hidden_.data);
  clearing_.run({}, branch_.data);
  if (own_rows_.count == 0) return;
  device_.rotary({positions_.span(), frequencies_.span(), config_.rotary.magnitude, turns_.data});
}

Rows Forward::projected(int layer) const {
  const int64_t size = config_.projected_size(layer);
  return {projected_.data.first(projected_.count * size), projected_.count, size};
}

Rows Forward::project(int layer) {
  const Rows all = projected(layer);
  if (all.count == 0) return all;
  const LayerWeights& weights = layers_[layer];
  for (int64_t column = 0; const std::vector<Projection>& stack : weights.inputs) {
    device_.linear(
        {own_rows_, &weights.attention_norm, stack, Combine::concatenate, all.from_column(column)});
    for (const Projection& projection : stack) column += projection.matrix.rows;
  }
  return all;
}

RotateArgs Forward::rotation(int layer) const {
  const LayerWeights& weights = layers_[layer];
  const int64_t num_factors = key_factors_.span().size() / config_.num_layers();
  return {.heads = config_.heads,
          .query_norm = weights.query_norm ? &*weights.query_norm : nullptr,
          .key_norm = weights.key_norm ? &*weights.key_norm : nullptr,
          .key_factors = key_factors_.span().subspan(layer * num_factors, num_factors),
          .has_gates = config_.layers[layer].attention.is_gated,
          .growth = config_.query_growth};
}

void Forward::rotate(int layer, int64_t first_row, DeviceSpan<float> queries, const KvRows& kv,
                     DeviceSpan<const int64_t> kv_offsets) {
  const int64_t count = kv_offsets.size();
  if (count == 0) return;
  const int64_t query_size = config_.heads.query_size();
  RotateArgs args = rotation(layer);
  args.projected = projected(layer).slice(first_row, count);
  if (config_.layers[layer].attention.rotates) args.turns = turns_.slice(first_row, count).data;
  args.queries = queries.subspan(first_row * query_size, count * query_size);
  args.kv = kv;
  args.kv_offsets = kv_offsets;
  args.positions = positions_.span().subspan(first_row, count);
  device_.rotate(args);
}

void Forward::finish_layer(int layer, DeviceSpan<float> mixed) {
  if (hidden_.count == 0) return;
  const LayerSpec& spec = config_.layers[layer];
  const LayerWeights& weights = layers_[layer];
  const float scale = members_ * spec.residual_scale;
  const Rows& sums = spec.norms_outputs ? branch_ : hidden_;
  if (own_rows_.count > 0) {
    const Rows rows{mixed, own_rows_.count, mixed_size(spec.mixer)};
    if (const int64_t size = config_.heads.head_dim;
        spec.mixer != Mixer::delta && spec.attention.is_gated) {
      device_.apply_gates({rows,
                           projected(layer).from_column(size),
                           Activation::sigmoid,
                           {size, config_.heads.num_heads, 2 * size}});
    }
    // A sink leaves the tokens sigmoid(their log-sum-exp - sink) of a head's softmax. Only here is
    // that sum whole, so the sink counts once.
    if (weights.sinks) {
      device_.apply_gates({rows,
                           rows.from_column(config_.heads.query_size()),
                           Activation::sigmoid,
                           {config_.heads.head_dim, config_.heads.num_heads, 1, true},
                           weights.sinks});
    }
    device_.linear({rows,
                    nullptr,
                    {&weights.output, 1},
                    Combine::add,
                    sums.slice(first_own_row_, rows.count),
                    scale});
  }
  add_up(weights.attention_output_norm);
  feed_forward(layer, sums, scale);
  add_up(weights.mlp_output_norm);
}

void Forward::add_up(const std::optional<Norm>& output_norm) {
  group_.average(output_norm ? branch_.data : hidden_.data);
  if (output_norm) device_.add_normed({branch_, *output_norm, hidden_});
}

void Forward::feed_forward(int layer, const Rows& sums, float scale) {
  const LayerWeights& weights = layers_[layer];
  const LayerSpec& spec = config_.layers[layer];
  const auto mix_experts = [&] {
    if (!spec.experts) return;
    device_.mix_experts(
        {hidden_, weights.mlp_norm, weights.experts.value(), spec.experts->routing, scale});
  };
  if (!spec.mlp) {
    mix_experts();
    return;
  }
  const auto& [gate_up, down, router] = weights.mlp.value();
  const MlpArgs mlp{hidden_, weights.mlp_norm, std::span(gate_up).first<2>(), down, inner_, scale};
  if (!spec.experts && !spec.mlp->is_gelu && !spec.norms_outputs) {
    device_.mlp(mlp);
    return;
  }
  // The MLP reads the rows before the experts add to them.
  const int64_t size = spec.mlp->inner_size;
  const Rows gated = inner_.from_column(spec.mlp->is_gelu ? size : 0);
  if (spec.mlp->is_gelu) {
    device_.linear({hidden_, &weights.mlp_norm, gate_up, Combine::concatenate, inner_});
    device_.apply_gates({gated, inner_, Activation::gelu, {size}});
  } else {
    device_.linear(mlp.first_half());
  }
  if (router) {
    device_.linear({hidden_, &weights.mlp_norm, {&*router, 1}, Combine::concatenate, mlp_weights_});
    device_.apply_gates(
        {.values = gated, .gates = mlp_weights_, .runs = {.size = size, .share_gate = true}});
  }
  mix_experts();
  device_.linear({gated, nullptr, {&down, 1}, Combine::add, sums, scale});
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
