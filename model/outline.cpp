#include "model/outline.h"

#include <nlohmann/json.hpp>

#include "model/families/families.h"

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

}  // namespace sfi
