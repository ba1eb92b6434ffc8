#include "model/families/families.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "model/families/decoder.h"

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

}  // namespace

ModelConfig read_model_config(const JsonField& config,
                              const std::optional<std::string>& rope_scaling) {
  const Json parsed = rope_scaling ? parse_json(*rope_scaling, "--rope-scaling") : Json();
  ConfigFile file{config};
  if (rope_scaling) file.rope_scaling.emplace(parsed, "--rope-scaling");

  const JsonField type = config.at("model_type");
  std::vector<std::string_view> supported;
  for (const Family& family : kFamilies) {
    if (family.model_type == type.string()) return family.read(file);
    supported.push_back(family.model_type);
  }
  type.reject_as_not(fmt::format("a supported architecture ({})", fmt::join(supported, ", ")));
}

}  // namespace sfi
