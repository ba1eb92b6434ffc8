#include "model/config.h"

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

const ExpertSpec* ModelConfig::experts() const {
  for (const LayerSpec& layer : layers) {
    if (layer.experts) return &*layer.experts;
  }
  return nullptr;
}

}  // namespace sfi
