// The parts of config.json that families share, for the families' own files.
#pragma once

#include <optional>
#include <string>

#include "common/json.h"
#include "model/config.h"

namespace sfi {

inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxExperts = 1024;

struct ConfigFile : JsonField {
  std::optional<JsonField> rope_scaling;  // the user's, which extends the file's
};

// What a family's absent keys mean, where that differs from Llama.
struct FamilyDefaults {
  std::optional<int64_t> head_dim;      // else the hidden size over the heads
  std::optional<int64_t> num_kv_heads;  // else as many as the heads
  double rope_theta = 10000;
  bool tied_embeddings = false;
  // Whether `sliding_window` counts only with `use_sliding_window`, which the family then checks.
  bool has_window_switch = false;
  bool has_other_mixers = false;       // then the family reads the layers' types and the window
  std::optional<double> turned_share;  // see RotaryBasis
};

// Reads the sizes and the rotary settings, and gives each layer Llama's attention. The family adds
// the layers' feed-forward parts.
ModelConfig read_decoder(const ConfigFile& config, const FamilyDefaults& defaults = {});

// `width_key` names the inner size.
MlpSpec read_mlp(const ConfigFile& config, const std::string& width_key, bool bias = false);
ExpertSpec read_experts(const ConfigFile& config, const std::string& width_key, bool normalize);

// Sets the layers' mixers from `layer_types`, where `other` may stand beside full attention.
// Without that list, every `interval`th layer has full attention, or with 0, none.
void read_mixers(const ConfigFile& config, Mixer other, int64_t interval, ModelConfig& model);
// Call it after read_mixers. A window that covers the whole context makes its layers full ones.
void set_window(int64_t window, ModelConfig& model);
// Gives the layers their experts or MLPs, as Qwen's mixtures of experts have them.
void add_qwen_experts(const ConfigFile& config, bool normalize, ModelConfig& model);

// For a config whose `use_sliding_window` gives some layer a window.
[[noreturn]] void refuse_sliding_window(const ConfigFile& config);

#define SFI_FAMILY(type) ModelConfig read_##type(const ConfigFile& config);
#include "model/families/table.inc"
#undef SFI_FAMILY

}  // namespace sfi
