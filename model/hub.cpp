#include "model/hub.h"

#include <fcntl.h>

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <thread>

#include "common/files.h"
#include "common/log.h"
#include "common/machine.h"
#include "common/progress.h"
#include "common/sha256.h"
#include "common/sizes.h"
#include "model/chat_template.h"
#include "model/checkpoint.h"
#include "model/hub_client.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxFruitlessTries = 3;

enum class Wanted : uint8_t { config, checkpoint };

bool is_hub_id(const std::string& name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return stays_inside_folder(name) && !name.starts_with('.') && !name.ends_with('/') &&
         std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1;
}

std::optional<std::string> first_word_of(const fs::path& path) {
  std::string word;
  if (std::ifstream(path) >> word) return word;
  return std::nullopt;
}

std::string sha256_of(const fs::path& path) {
  const MappedFile file(path);
  return sha256_hex(as_text(file.bytes()));
}

// One repository in the cache: blobs/ETAG holds the bytes, snapshots/COMMIT/NAME links to them, and
// refs/main names the commit.
class CachedRepository {
 public:
  CachedRepository(const std::string& id, const HubSettings& settings)
      : id_(id), client_(settings.endpoint, settings.token, id) {
    std::string name = "models--" + id;
    if (const size_t slash = name.find('/'); slash != std::string::npos)
      name.replace(slash, 1, "--");
    folder_ = settings.cache / name;
    locks_ = settings.cache / ".locks" / name;
  }

  // The snapshot of the main branch, if it has all that is wanted.
  std::optional<fs::path> cached_snapshot(Wanted wanted) const {
    const std::optional<std::string> commit = first_word_of(folder_ / "refs/main");
    if (!commit || !stays_inside_folder(*commit)) return std::nullopt;
    fs::path snapshot = folder_ / "snapshots" / *commit;
    const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
    if (!has("config.json")) return std::nullopt;
    if (wanted == Wanted::config) return snapshot;
    const bool has_weights =
        has(kWeightsFile) || (has(kWeightsIndexFile) &&
                              std::ranges::all_of(shard_names(snapshot / kWeightsIndexFile), has));
    if (has_weights && has("tokenizer.json")) return snapshot;
    return std::nullopt;
  }

  fs::path update(Wanted wanted) {
    const std::optional<HubFileInfo> config = client_.find("main", "config.json");
    if (!config) {
      refuse("'{}' is not a folder, and the Hub has no checkpoint of that name: check the spelling",
             id_);
    }
    commit_ = config->commit;
    fetch_required("config.json");
    if (wanted == Wanted::config) {
      // An older snapshot that is whole stays the one to use offline.
      return cached_snapshot(Wanted::checkpoint) ? snapshot() : publish();
    }
    load_model_config(snapshot());  // refuses an unsupported model before its weights are fetched
    fetch_required("tokenizer.json");
    for (const char* name :
         {"generation_config.json", kTokenizerConfigFile, kSpecialTokensFile, kChatTemplateFile}) {
      fetch(name);
    }
    if (!fs::exists(snapshot() / kWeightsIndexFile) && fetch(kWeightsFile)) return publish();
    fetch_required(kWeightsIndexFile);
    for (const std::string& name : shard_names(snapshot() / kWeightsIndexFile))
      fetch_required(name);
    return publish();
  }

 private:
  fs::path snapshot() const { return folder_ / "snapshots" / commit_; }

  // Moves refs/main only now, so that an interrupted update leaves the old snapshot in use.
  fs::path publish() const {
    if (first_word_of(folder_ / "refs/main") != commit_) {
      const fs::path draft = folder_ / fmt::format("refs/.main.{}.{}", host_name(), ::getpid());
      fs::create_directories(draft.parent_path());
      FileDescriptor(draft, O_WRONLY | O_CREAT | O_TRUNC).write_all(commit_);
      fs::rename(draft, folder_ / "refs/main");
    }
    return snapshot();
  }

  void fetch_required(const std::string& name) {
    if (!fetch(name)) {
      refuse("{} has no {}: sfi needs safetensors weights and a tokenizer.json", id_, name);
    }
  }

  // Returns false if the repository has no such file.
  bool fetch(const std::string& name) {
    const fs::path link = snapshot() / name;
    if (fs::exists(link)) return true;
    const std::optional<HubFileInfo> info = client_.find(commit_, name);
    if (!info) return false;
    const fs::path blob = folder_ / "blobs" / info->etag;
    for (const fs::path& folder : {locks_, blob.parent_path(), link.parent_path()}) {
      fs::create_directories(folder);
    }
    const FileDescriptor lock(locks_ / (info->etag + ".lock"), O_RDWR | O_CREAT);
    if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      log_info("waiting for another process that is downloading {}", name);
      ::flock(lock.get(), LOCK_EX);
    }
    if (!fs::exists(blob)) download(name, *info, blob);
    if (!fs::exists(link)) {
      fs::remove(link);  // a link whose blob was deleted
      fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
    }
    return true;
  }

  void download(const std::string& name, const HubFileInfo& info, const fs::path& blob) const {
    const fs::path partial = blob.string() + ".incomplete";
    if (fs::exists(partial) && std::cmp_greater(fs::file_size(partial), info.size.value_or(0))) {
      fs::remove(partial);
    }
    const FileDescriptor file(partial, O_WRONLY | O_CREAT | O_APPEND);
    log_info("downloading {} of {}{}", name, id_,
             info.size ? " (" + format_bytes(*info.size) + ")" : "");
    append_rest(name, info, file);
    const bool has_hash = info.etag.size() == 64;
    if (file.size() != info.size.value_or(file.size()) ||
        (has_hash && sha256_of(partial) != info.etag)) {
      fs::remove(partial);
      refuse("{} of {} arrived damaged (its size or SHA-256 is wrong): run again", name, id_);
    }
    file.sync();
    fs::rename(partial, blob);
  }

  void append_rest(const std::string& name, const HubFileInfo& info,
                   const FileDescriptor& file) const {
    ProgressBar progress(name, info.size.value_or(0), ProgressBar::Unit::bytes);
    int64_t done = file.size();
    for (int fruitless = 0; done != info.size;) {
      const int64_t before = done;
      try {
        client_.download(commit_, name, done, [&](std::string_view bytes) {
          done += std::ssize(bytes);
          if (done > info.size.value_or(done))
            refuse("{} of {} is longer than announced: run again, or check HF_ENDPOINT", name, id_);
          file.write_all(bytes);
          progress.update(done);
        });
        return;
      } catch (const Unreachable& error) {
        fruitless = done > before ? 0 : fruitless + 1;
        if (fruitless == kMaxFruitlessTries) throw;
        log_warning("{}; resuming at {}", error.what(), format_bytes(done));
        std::this_thread::sleep_for(Seconds(0.5 * fruitless));
      }
    }
  }

  std::string id_;
  HubClient client_;
  fs::path folder_;
  fs::path locks_;
  std::string commit_;
};

fs::path resolve_hub_id(const std::string& model, const HubSettings& settings, Wanted wanted) {
  CachedRepository repository(model, settings);
  if (settings.offline) {
    if (const auto cached = repository.cached_snapshot(wanted)) return *cached;
    refuse(
        "{} is not a folder, nor whole in the cache {}, and HF_HUB_OFFLINE is set: unset it to "
        "download the model",
        model, settings.cache.string());
  }
  try {
    return repository.update(wanted);
  } catch (const InputError& error) {
    if (const auto cached = repository.cached_snapshot(wanted)) {
      log_warning("{}; using the cached copy", error.what());
      return *cached;
    }
    if (dynamic_cast<const Unreachable*>(&error) == nullptr) throw;
    refuse(
        "{}. Check the network and HF_ENDPOINT and run again, which resumes the download, or "
        "pass a folder as --model",
        error.what());
  }
}

[[noreturn]] void refuse_path(const fs::filesystem_error& error) {
  refuse("cannot use {}: {}. HF_HOME moves the model cache", error.path1().string(),
         error.code().message());
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path user_home = home_folder();
  const auto path_from = [&](const char* variable, const fs::path& fallback) -> fs::path {
    const std::string value = environment_variable(variable).value_or(fallback);
    return value.starts_with("~/") ? user_home / value.substr(2) : fs::path(value);
  };
  const fs::path home =
      path_from("HF_HOME", path_from("XDG_CACHE_HOME", user_home / ".cache") / "huggingface");
  HubSettings settings{
      .cache = path_from("HF_HUB_CACHE", path_from("HUGGINGFACE_HUB_CACHE", home / "hub")),
      .endpoint = environment_variable("HF_ENDPOINT").value_or("https://huggingface.co"),
      .token = environment_variable("HF_TOKEN")};
  if (!settings.token) settings.token = first_word_of(path_from("HF_TOKEN_PATH", home / "token"));
  if (settings.token) std::erase_if(*settings.token, [](unsigned char c) { return c <= ' '; });
  std::string offline = environment_variable("HF_HUB_OFFLINE").value_or("");
  for (char& c : offline) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  settings.offline = offline == "1" || offline == "ON" || offline == "YES" || offline == "TRUE";
  return settings;
}

fs::path resolve_model(const std::string& model, const HubSettings& settings) try {
  if (fs::is_directory(model)) return model;
  if (fs::exists(model)) refuse("--model {} is a file: name the checkpoint's folder", model);
  if (!is_hub_id(model)) refuse("--model {} is neither a folder nor a Hub id (OWNER/NAME)", model);
  return resolve_hub_id(model, settings, Wanted::checkpoint);
} catch (const fs::filesystem_error& error) {
  refuse_path(error);
}

fs::path resolve_config(const std::string& model, const HubSettings& settings) try {
  if (fs::is_directory(model)) {
    fs::path file = fs::path(model) / "config.json";
    if (fs::exists(file)) return file;
    refuse("{} has no config.json: --model must name a checkpoint, or its config", model);
  }
  if (fs::exists(model)) return model;
  if (!is_hub_id(model) || model.ends_with(".json"))
    refuse("--model {} is not a file, a folder or a Hub id (OWNER/NAME)", model);
  return resolve_hub_id(model, settings, Wanted::config) / "config.json";
} catch (const fs::filesystem_error& error) {
  refuse_path(error);
}

}  // namespace sfi
