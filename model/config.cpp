#include "model/config.h"

#include <algorithm>

#include "common/error.h"

namespace sfi {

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

std::vector<int64_t> DeltaShape::matrix_widths() const {
  const int64_t values = int64_t{values_per_key} * value_dim;
  if (is_grouped) return {2 * (key_dim + values), int64_t{2} * values_per_key};
  return {key_dim, key_dim, values, values, values_per_key, values_per_key};
}

DeltaShape DeltaShape::part(const Range& key_heads) const {
  DeltaShape own = *this;
  own.first_key_head += static_cast<int32_t>(key_heads.first);
  own.num_key_heads = static_cast<int32_t>(key_heads.count);
  return own;
}

int ModelConfig::count_before(int layer, Mixer mixer) const {
  return static_cast<int>(
      std::ranges::count(layers.begin(), layers.begin() + layer, mixer, &LayerSpec::mixer));
}

int64_t ModelConfig::projected_size(int layer) const {
  if (layers[layer].mixer == Mixer::delta) return delta.input_size();
  return (layers[layer].attention.is_gated ? 2 : 1) * heads.query_size() + 2 * heads.key_size();
}

const ExpertSpec* ModelConfig::experts() const {
  for (const LayerSpec& layer : layers) {
    if (layer.experts) return &*layer.experts;
  }
  return nullptr;
}

}  // namespace sfi
