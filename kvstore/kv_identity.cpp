#include "kvstore/kv_identity.h"

#include <fmt/ranges.h>

#include "common/files.h"
#include "kvstore/io_threads.h"

namespace sfi {
namespace {

// Raise it when a correction changes what KV a model makes, int8's factors and rounding included:
// stored pages then become misses.
constexpr int kKvRevision = 1;

// A null stands for a bias, or a norm of queries or keys, that the model lacks.
std::vector<const HostTensor*> tensors_of(const HostWeights& weights) {
  std::vector<const HostTensor*> tensors;
  for (const auto& [spec, values, bias, scales, interleaving] : weights.tensors) {
    if (!spec.makes_kv()) continue;
    if (spec.role == Role::query && weights.find(Role::query_norm, spec.layer) == nullptr)
      tensors.insert(tensors.end(), 2, nullptr);
    tensors.push_back(&values);
    if (spec.is_projection() || bias) tensors.push_back(bias ? &*bias : nullptr);
  }
  return tensors;
}

// Only settings that differ from Llama's appear, so a new setting leaves other models' hashes
// alone.
std::string describe_settings(const ModelConfig& config) {
  std::string text;
  if (const ExpertSpec* experts = config.experts()) {
    text += fmt::format(" routing {} {}", experts->routing.num_chosen, experts->routing.normalize);
    if (const Gating& gating = experts->gating; gating != Gating())
      text += fmt::format(" gating {} {} {}", gating.gain, gating.limit, gating.up_offset);
  }
  if (config.embedding_scale != 1) text += fmt::format(" embedding {}", config.embedding_scale);
  if (const auto& [rate, period] = config.query_growth; rate != 0)
    text += fmt::format(" growth {} {}", rate, period);
  if (const std::optional<Rotary>& own = config.window_rotary)
    text += fmt::format(" local {:.9e} {:.9e}", own->magnitude, fmt::join(own->frequencies, " "));
  for (int index = 0; index < config.num_layers(); ++index) {
    const LayerSpec& layer = config.layers[index];
    if (layer.mixer == Mixer::window) text += fmt::format(" window {} {}", index, config.window);
    if (layer.mixer == Mixer::delta)
      text += fmt::format(" delta {} {} {}", index, config.delta.key_dim, config.delta.num_taps);
    if (layer.attention.scale != config.heads.usual_scale())
      text += fmt::format(" attention {} {}", index, layer.attention.scale);
    if (!layer.attention.rotates) text += fmt::format(" unrotated {}", index);
    if (layer.residual_scale != 1)
      text += fmt::format(" residual {} {}", index, layer.residual_scale);
  }
  return text;
}

std::string describe(const HostTensor* tensor) {
  if (tensor == nullptr) return "none";
  return fmt::format("{} {} {} {}", static_cast<int>(tensor->type), tensor->rows, tensor->columns,
                     sha256_hex(as_text(tensor->bytes)));
}

}  // namespace

// Ten digits tell rotary settings apart, and hide the last bits in which libraries' powers differ.
Digest kv_identity(const ModelConfig& config, const HostWeights& weights, int num_threads) {
  const HeadShape& heads = config.heads;
  std::string text = fmt::format(
      "{} {} {} {} {} {} {:.6e} {:.9e} {:.9e}", kKvRevision, config.model_type, heads.num_heads,
      heads.num_kv_heads, heads.head_dim, name_of(heads.kv_type), config.norm_epsilon,
      config.rotary.magnitude, fmt::join(config.rotary.frequencies, " "));
  text += describe_settings(config);
  IoThreads threads(num_threads);
  std::vector<std::future<std::string>> lines;
  for (const HostTensor* tensor : tensors_of(weights))
    lines.push_back(threads.run([tensor] { return describe(tensor); }));
  for (std::future<std::string>& line : lines) text += "\n" + line.get();
  return sha256(text);
}

Digest member_identity(std::span<const Digest> of_members, int head_part) {
  if (of_members.size() == 1) return of_members.front();
  std::string text = fmt::format("split {} {}", of_members.size(), head_part);
  for (const Digest& each : of_members) text.append(each.begin(), each.end());
  return sha256(text);
}

}  // namespace sfi
