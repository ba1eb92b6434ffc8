#include "model/outline.h"

#include <nlohmann/json.hpp>

#include "model/families/families.h"
#include "model/tensor_table.h"

namespace sfi {
namespace {

// transformers 5 renamed the key.
DType read_weight_type(const JsonField& config) {
  const std::optional<JsonField> named =
      config.find("dtype") ? config.find("dtype") : config.find("torch_dtype");
  if (!named || named->string() == "bfloat16") return DType::bf16;
  if (named->string() == "float16") return DType::f16;
  if (named->string() == "float32") return DType::f32;
  named->reject_as_not("bfloat16, float16 or float32");
}

}  // namespace

ModelOutline ModelOutline::load(const std::filesystem::path& config_file,
                                const std::optional<std::string>& rope_scaling, KvType kv_type) {
  const Json parsed = read_json_file(config_file);
  const JsonField config(parsed, config_file.string());
  ModelOutline outline{read_model_config(config, rope_scaling), read_weight_type(config)};
  outline.config.heads = with_kv_type(outline.config.heads, kv_type);
  return outline;
}

double ModelOutline::layer_weight_bytes() const {
  if (!config.fp8) return static_cast<double>(size_of(weight_type));
  const int64_t columns = config.fp8->columns == 0 ? config.hidden_size : config.fp8->columns;
  return 1 + static_cast<double>(sizeof(float)) / static_cast<double>(columns);
}

int64_t ModelOutline::weight_bytes() const {
  int64_t bytes = parameters().total * size_of(weight_type);
  if (!config.fp8) return bytes;
  for (const TensorSpec& tensor : list_tensors(config)) {
    if (!tensor.is_projection()) continue;
    bytes += matrix_bytes(DType::fp8, tensor.rows, tensor.columns, config.fp8->scale_shift()) -
             tensor.size() * size_of(weight_type);
  }
  return bytes;
}

}  // namespace sfi
