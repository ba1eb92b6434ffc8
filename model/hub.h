// Resolves a model's name to a folder, through the cache that Hugging Face's own tools use.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace sfi {

struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;
  std::optional<std::string> token;
  bool withholds_token = false;  // HF_HUB_DISABLE_IMPLICIT_TOKEN is why there is none
  bool offline = false;
  std::string offline_variable = "HF_HUB_OFFLINE";  // for messages

  // From the variables that huggingface_hub reads, and its saved token.
  static HubSettings from_environment();
};

// `model` is a folder, or a Hub id whose main branch is downloaded if the cache lacks it.
// Processes may call this at once: where locks work, only one of them downloads each file.
std::filesystem::path resolve_model(const std::string& model, const HubSettings& settings);

// The path of the model's config.json; `model` may also name that file. For a Hub id, only that
// file is downloaded.
std::filesystem::path resolve_config(const std::string& model, const HubSettings& settings);

}  // namespace sfi
