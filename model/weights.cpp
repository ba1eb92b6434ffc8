#include "model/weights.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/bug.h"
#include "common/error.h"
#include "common/files.h"
#include "model/interleaved_weights.h"

namespace sfi {
namespace {

// A multimodal checkpoint keeps its text model under one of two prefixes.
std::string full_name(const TensorFiles& files, const TensorName& name, const TensorSpec& spec) {
  constexpr std::string_view kBody = "model.";
  std::string plain(name.pattern);
  if (spec.layer != kNoLayer) {
    plain = fmt::format("model.layers.{}.{}", spec.layer,
                        fmt::format(fmt::runtime(name.pattern), spec.expert.value_or(0)));
  }
  if (std::string nested = "language_model." + plain; files.contains(nested)) return nested;
  std::string nested = "model.language_model." + plain.substr(kBody.size());
  return plain.starts_with(kBody) && files.contains(nested) ? nested : plain;
}

// If the checkpoint has none of its names, the first is the one that is reported missing.
const TensorName& choose_name(const ModelConfig& config, const TensorFiles& files,
                              const TensorSpec& spec) {
  const bool is_of_delta = spec.layer != kNoLayer &&
                           config.layers[spec.layer].mixer == Mixer::delta &&
                           config.delta_names.contains(spec.role);
  const std::vector<TensorName>& names =
      (is_of_delta ? config.delta_names : config.tensor_names).at(spec.role);
  const auto held = std::ranges::find_if(
      names, [&](const TensorName& name) { return files.contains(full_name(files, name, spec)); });
  return held == names.end() ? names.front() : *held;
}

HostWeight find_weight(const ModelConfig& config, TensorFiles& files, const TensorSpec& spec) {
  const TensorName& name = choose_name(config, files, spec);
  const std::string stored = full_name(files, name, spec);
  if (name.is_interleaved)
    return find_interleaved(files, stored, name, spec, config.experts()->num_experts);
  const int64_t stored_rows = std::max(spec.fused_rows, name.num_parts * spec.rows);
  const int64_t first_row = spec.first_fused_row + name.part * spec.rows;
  std::vector<int64_t> shape{stored_rows, spec.columns};
  if (spec.is_vector()) shape = {spec.columns};
  if (spec.role == Role::delta_taps)
    shape = {spec.columns / config.delta.num_taps, 1, config.delta.num_taps};
  const bool is_stacked = spec.expert && name.pattern.find("{}") == std::string_view::npos;
  const int64_t index = is_stacked ? spec.expert.value() : 0;
  if (is_stacked) shape.insert(shape.begin(), config.experts()->num_experts);
  const HostTensor all = files.get(stored, shape);
  HostWeight weight{spec, spec.is_vector() ? HostTensor{all.type, 1, spec.columns, all.bytes}
                                           : all.slice(index * stored_rows + first_row, spec.rows)};
  if (spec.has_bias)
    weight.bias = files.get(stored.substr(0, stored.rfind('.')) + ".bias", {spec.rows});
  const bool is_fp8 = weight.values.type == DType::fp8;
  if ((is_fp8 && spec.is_vector()) || (weight.bias && weight.bias->type == DType::fp8)) {
    refuse("{}: {} has a norm or a bias in F8_E4M3, and only matrices may have that type",
           files.folder().string(), stored);
  }
  if (!is_fp8) return weight;
  weight.scales = find_scales(files, config.fp8.value_or(Fp8Blocks()), stored,
                              is_stacked ? shape.front() : 1, index, stored_rows, spec.columns);
  weight.scales->first_row = first_row;
  return weight;
}

void require_one_type(const ModelConfig& config, const TensorFiles& files, const HostWeight& first,
                      const HostWeight& other) {
  if (other.values.type == first.values.type) return;
  refuse(
      "{}: the tensors {} and {} differ in type, and a layer's experts must all have one: save the "
      "checkpoint again in one type",
      files.folder().string(), full_name(files, choose_name(config, files, first.spec), first.spec),
      full_name(files, choose_name(config, files, other.spec), other.spec));
}

// A tied pair may be stored under either name, or under both.
void check_tie(ModelConfig& config, TensorFiles& files) {
  const TensorName head = config.tensor_names.at(Role::unembedding).front();
  if (!files.contains(full_name(files, head, {}))) return;
  config.tensor_names.at(Role::embedding).push_back(head);
  const auto table = [&](Role role) {
    return find_weight(config, files, {role, kNoLayer, config.vocab_size, config.hidden_size})
        .values;
  };
  const HostTensor embedding = table(Role::embedding);
  const HostTensor unembedding = table(Role::unembedding);
  config.tied_embeddings = embedding.type == unembedding.type && embedding.type != DType::fp8 &&
                           as_text(embedding.bytes) == as_text(unembedding.bytes);
}

}  // namespace

std::span<const HostWeight> HostWeights::of_layer(int layer) const {
  return std::ranges::equal_range(tensors, layer, {},
                                  [](const HostWeight& weight) { return weight.spec.layer; });
}

const HostWeight* HostWeights::find(Role role, int layer) const {
  for (const HostWeight& weight : of_layer(layer)) {
    if (weight.spec.role == role) return &weight;
  }
  return nullptr;
}

const HostWeight& HostWeights::at(Role role, int layer) const {
  const HostWeight* weight = find(role, layer);
  expect(weight != nullptr, "a tensor that the model has");
  return *weight;
}

int64_t HostWeights::bytes_per_step() const {
  const bool is_tied = find(Role::unembedding) == nullptr;
  int64_t sum = 0;
  for (const HostWeight& weight : tensors) {
    const TensorSpec& spec = weight.spec;
    if (spec.is_vector() || spec.is_unchosen || (spec.role == Role::embedding && !is_tied))
      continue;
    sum += std::ssize(weight.values.bytes);
  }
  return sum;
}

int64_t HostWeights::unchosen_bytes() const {
  int64_t sum = 0;
  for (const HostWeight& weight : tensors)
    sum += weight.spec.is_unchosen ? std::ssize(weight.values.bytes) : 0;
  return sum;
}

int64_t HostWeights::total_bytes() const {
  int64_t sum = 0;
  for (const HostWeight& weight : tensors)
    sum += weight.spec.is_vector() ? 0 : std::ssize(weight.values.bytes);
  return sum;
}

HostWeights find_weights(ModelConfig& config, TensorFiles& files) {
  if (config.tied_embeddings) check_tie(config, files);
  HostWeights weights;
  for (const TensorSpec& spec : list_tensors(config)) {
    const HostWeight& added = weights.tensors.emplace_back(find_weight(config, files, spec));
    if (spec.expert)
      require_one_type(config, files, weights.at(Role::expert_gate, spec.layer), added);
  }
  const bool has_fp4 = std::ranges::any_of(
      weights.tensors, [](const HostWeight& weight) { return weight.values.type == DType::mxfp4; });
  for (LayerSpec& layer : config.layers) {
    if (layer.experts) layer.experts->is_mxfp4 = has_fp4;
  }
  if (config.rounds_embedding_scale && weights.at(Role::embedding).values.type == DType::bf16)
    config.embedding_scale = to_float(to_bf16(config.embedding_scale));
  return weights;
}

}  // namespace sfi
