#include "model/families/families.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "model/families/decoder.h"
#include "model/fp8_weights.h"
#include "model/generation_config.h"

namespace sfi {
namespace {

struct Family {
  std::string_view model_type;
  ModelConfig (*read)(const ConfigFile&);
};

constexpr Family kFamilies[] = {
#define SFI_FAMILY(type) {#type, read_##type},
#include "model/families/table.inc"
#undef SFI_FAMILY
};

// A multimodal `model_type`, and the family of its text model unless that names its own.
struct Multimodal {
  std::string_view model_type, text_type;
};

constexpr Multimodal kMultimodal[] = {{"gemma3", "gemma3_text"},
                                      {"mistral3", "mistral"},
                                      {"qwen3_5", "qwen3_5_text"},
                                      {"qwen3_5_moe", "qwen3_5_moe_text"}};

ModelConfig read_family(const ConfigFile& config) {
  const JsonField type = config.at("model_type");
  std::vector<std::string_view> supported;
  for (const Family& family : kFamilies) {
    if (family.model_type == type.string()) return family.read(config);
    supported.push_back(family.model_type);
  }
  for (const Multimodal& each : kMultimodal) supported.push_back(each.model_type);
  type.reject_as_not(fmt::format("a supported architecture ({})", fmt::join(supported, ", ")));
}

// The quantisation, the tie of the embeddings and some end tokens stand outside `text_config`.
ModelConfig read_text_part(const ConfigFile& outer, std::string_view text_type) {
  if (const auto architectures = outer.find("architectures")) {
    for (const JsonField& name : architectures->elements()) {
      if (!name.string().ends_with("ForConditionalGeneration"))
        name.reject_as_not("a model that generates text");
    }
  }
  const JsonField inner = outer.at("text_config");
  const std::string type = inner.string_or("model_type", std::string(text_type));
  Json settings = inner.raw();
  settings["model_type"] = type;
  ModelConfig model = read_family({inner.with(settings), outer.rope_scaling});
  if (const auto quantization = outer.find("quantization_config"))
    model.fp8 = read_quantization(*quantization);
  model.tied_embeddings |= outer.boolean_or("tie_word_embeddings", false);
  std::ranges::copy(read_end_tokens(outer), std::back_inserter(model.end_tokens));
  return model;
}

}  // namespace

ModelConfig read_model_config(const JsonField& config,
                              const std::optional<std::string>& rope_scaling) {
  const Json parsed = rope_scaling ? parse_json(*rope_scaling, "--rope-scaling") : Json();
  ConfigFile file{config};
  if (rope_scaling) file.rope_scaling.emplace(parsed, "--rope-scaling");
  for (const auto& [model_type, text_type] : kMultimodal) {
    if (model_type == config.at("model_type").string()) return read_text_part(file, text_type);
  }
  return read_family(file);
}

}  // namespace sfi
