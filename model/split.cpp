#include "model/split.h"

#include <fmt/ranges.h>

#include <numeric>

#include "common/error.h"
#include "common/sizes.h"

namespace sfi {
namespace {

// The fastest kernels take multiples of this, and a word of a grammar's mask has as many tokens.
constexpr int64_t kCutUnit = 32;

Range cut_evenly(int64_t size, const Share& share) {
  const int64_t parts = share.split.group_size;
  int64_t unit = kCutUnit;
  while (ceil_div(size, unit) < parts) unit /= 2;
  const auto edge = [&](int64_t index) {
    return std::min(ceil_div(size, unit) * index / parts * unit, size);
  };
  return {edge(share.member), edge(share.member + 1) - edge(share.member)};
}

Range cut_by_heads(int64_t size, const Share& share) {
  return Range{share.head_part(), 1}.times(size / share.split.head_parts);
}

}  // namespace

std::optional<Split> Split::of(const ModelConfig& config, int group_size) {
  int64_t most = ceil_div(config.vocab_size, kCutUnit);
  for (const LayerSpec& layer : config.layers) {
    if (layer.mlp) most = std::min(most, layer.mlp->inner_size);
    if (const std::optional<ExpertSpec>& experts = layer.experts)
      most = std::min(most, experts->inner_size / (experts->is_mxfp4 ? kFp4Block : 1));
  }
  if (group_size > most) return std::nullopt;
  return Split{group_size, std::gcd(group_size, std::gcd(config.heads.num_kv_heads,
                                                         config.delta.num_key_heads))};
}

std::vector<Split> Split::all_of(const ModelConfig& config, int num_ranks) {
  std::vector<Split> splits;
  for (int size = 1; size <= num_ranks; ++size) {
    if (num_ranks % size != 0) continue;
    if (const std::optional<Split> split = of(config, size)) splits.push_back(*split);
  }
  return splits;
}

Split Split::required(const ModelConfig& config, int num_ranks, int group_size) {
  check_group_size(num_ranks, group_size);
  std::vector<int> sizes;
  for (const Split& split : all_of(config, num_ranks)) {
    if (split.group_size == group_size) return split;
    sizes.push_back(split.group_size);
  }
  refuse(
      "--tensor-parallel {} would leave a rank with no part of the model's MLPs or vocabulary: the "
      "values that work are {}",
      group_size, fmt::join(sizes, ", "));
}

void check_group_size(int num_ranks, int group_size) {
  if (num_ranks % group_size == 0) return;
  std::vector<int> sizes;
  for (int size = 1; size <= num_ranks; ++size) {
    if (num_ranks % size == 0) sizes.push_back(size);
  }
  refuse(
      "--tensor-parallel {} does not divide the {} rank(s): start a multiple of {} ranks, or "
      "choose "
      "one of {}",
      group_size, num_ranks, group_size, fmt::join(sizes, ", "));
}

std::string describe_layout(int num_ranks, int group_size) {
  return fmt::format("{} rank(s){}", num_ranks,
                     group_size == 1 ? "" : fmt::format(" in groups of {}", group_size));
}

ModelConfig Share::cut(const ModelConfig& whole) const {
  ModelConfig own = whole;
  const Range vocabulary = cut_evenly(whole.vocab_size, *this);
  own.first_token = static_cast<Token>(vocabulary.first);
  own.vocab_size = vocabulary.count;
  own.heads.num_heads /= split.head_parts;
  own.heads.num_kv_heads /= split.head_parts;
  own.delta = whole.delta.part(cut_by_heads(whole.delta.num_key_heads, *this));
  for (LayerSpec& layer : own.layers) {
    if (layer.mlp) layer.mlp->inner_size = cut_evenly(layer.mlp->inner_size, *this).count;
    if (layer.experts)
      layer.experts->inner_size = cut_evenly(layer.experts->inner_size, *this).count;
  }
  return own;
}

Slice Share::slice(const TensorSpec& tensor) const {
  const Range rows{0, tensor.rows}, columns{0, tensor.columns};
  switch (tensor.role) {
    case Role::query:
    case Role::key:
    case Role::value:
    case Role::delta_gate:
    case Role::delta_beta:
    case Role::delta_decay:
      return {cut_by_heads(tensor.rows, *this), columns};
    case Role::sinks:
    case Role::output:
      return {rows, cut_by_heads(tensor.columns, *this), head_part() == 0};
    case Role::embedding:
    case Role::unembedding:
    case Role::gate:
    case Role::up:
    case Role::expert_gate:
    case Role::expert_up:
      return {cut_evenly(tensor.rows, *this), columns};
    case Role::down:
    case Role::expert_down:
      return {rows, cut_evenly(tensor.columns, *this), member == 0};
    default:
      return {rows, columns};
  }
}

}  // namespace sfi
