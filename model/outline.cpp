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

int64_t tensor_bytes(const ModelOutline& model, const TensorSpec& tensor) {
  const ModelConfig& config = model.config;
  if (tensor.expert && config.experts()->is_mxfp4)
    return matrix_bytes(DType::mxfp4, tensor.rows, tensor.columns);
  if (config.fp8 && tensor.is_projection())
    return matrix_bytes(DType::fp8, tensor.rows, tensor.columns, config.fp8->scale_shift());
  return size_of(model.weight_type, tensor.size());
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
  int64_t bytes = 0;
  for (const TensorSpec& tensor : list_tensors(config)) {
    if (tensor.layer != kNoLayer && !tensor.is_vector() && !tensor.is_unchosen)
      bytes += tensor_bytes(*this, tensor);
  }
  return static_cast<double>(bytes) / static_cast<double>(parameters().layers);
}

int64_t ModelOutline::weight_bytes() const {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : list_tensors(config))
    bytes +=
        tensor_bytes(*this, tensor) + (tensor.has_bias ? size_of(weight_type, tensor.rows) : 0);
  return bytes;
}

bool ModelOutline::is_copied() const {
  return weight_type == DType::int8 || config.fp8 ||
         (config.experts() != nullptr &&
          config.tensor_names.at(Role::expert_gate).front().is_interleaved);
}

}  // namespace sfi
