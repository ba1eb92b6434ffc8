#include "model/hub.h"

#include <fcntl.h>

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>

#include "common/files.h"
#include "common/log.h"
#include "common/machine.h"
#include "common/progress.h"
#include "common/sha256.h"
#include "common/sizes.h"
#include "model/checkpoint.h"
#include "model/hub_client.h"
#include "model/partial_blob.h"
#include "text/chat_template.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxHttpBytes = 50'000'000'000;  // the Hub serves larger files only through Xet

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

bool is_switched_on(const std::string& variable) {
  std::string value = environment_variable(variable.c_str()).value_or("");
  for (char& c : value) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

std::optional<std::string> find_token(const fs::path& saved) {
  std::string token = environment_variable("HF_TOKEN")
                          .value_or(environment_variable("HUGGING_FACE_HUB_TOKEN").value_or(""));
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  if (token.empty()) return first_word_of(saved);
  return token;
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
      : id_(id), client_(settings, id) {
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
    has_fallback_ = cached_snapshot(wanted).has_value();
    const std::optional<HubFileInfo> config = find("main", "config.json");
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
         {"generation_config.json", kTokenizerConfigFile, kSpecialTokensFile, kChatTemplateFile,
          kDefaultTemplateFile, kToolUseTemplateFile, kProcessorTemplateFile}) {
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

  std::optional<HubFileInfo> find(const std::string& revision, const std::string& name) const {
    for (int num_failures = 1;; ++num_failures) {
      try {
        return client_.find(revision, name);
      } catch (const Unreachable& error) {
        if (has_fallback_) throw;
        wait_to_retry(error, num_failures);
      }
    }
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
    const std::optional<HubFileInfo> info = find(commit_, name);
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
    if (fs::is_symlink(link) && !fs::exists(link)) fs::remove(link);  // its blob was deleted
    std::error_code error;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
    // Another host may have made the same link.
    if (error && error != std::errc::file_exists) throw fs::filesystem_error("link", link, error);
    return true;
  }

  void download(const std::string& name, const HubFileInfo& info, const fs::path& blob) const {
    if (const int64_t size = info.size.value_or(0); size > kMaxHttpBytes) {
      refuse(
          "{0} of {1} has {2}, and the Hub serves files over 50 GB only through Xet, which sfi "
          "does not support: run `hf download {1}`, which fills the same cache, then run again",
          name, id_, format_bytes(size));
    }
    log_info("downloading {} of {}{}", name, id_,
             info.size ? " (" + format_bytes(*info.size) + ")" : "");
    const bool has_hash = info.etag.size() == 64;
    // If a resumed download is damaged, the fault may be in the part that it took over.
    for (const bool resumes : {true, false}) {
      const PartialBlob partial(blob);
      const FileDescriptor& file = partial.file();
      try {
        if (resumes) partial.resume(info.size.value_or(0), has_hash);
        const bool was_empty = file.size() == 0;
        append_rest(name, info, file);
        if (file.size() == info.size.value_or(file.size()) &&
            (!has_hash || sha256_of(partial.path()) == info.etag)) {
          partial.publish();
          return;
        }
        fs::remove(partial.path());
        if (was_empty) break;
      } catch (const std::runtime_error&) {
        if (partial.yield_to_published()) return;  // the process that finished removed our file
        throw;
      }
    }
    refuse("{} of {} arrived damaged (its size or SHA-256 is wrong): run again", name, id_);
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
        wait_to_retry(error, fruitless);
      }
    }
  }

  std::string id_;
  HubClient client_;
  fs::path folder_;
  fs::path locks_;
  std::string commit_;
  bool has_fallback_ = false;  // a cached copy, which is better than waiting for the Hub
};

fs::path resolve_hub_id(const std::string& model, const HubSettings& settings, Wanted wanted) {
  CachedRepository repository(model, settings);
  if (settings.offline) {
    if (const auto cached = repository.cached_snapshot(wanted)) return *cached;
    refuse(
        "{} is not a folder, nor whole in the cache {}, and {} is set: unset it to "
        "download the model",
        model, settings.cache.string(), settings.offline_variable);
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
      .withholds_token = is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")};
  if (!settings.withholds_token)
    settings.token = find_token(path_from("HF_TOKEN_PATH", home / "token"));
  if (!environment_variable("HF_HUB_OFFLINE") && environment_variable("TRANSFORMERS_OFFLINE"))
    settings.offline_variable = "TRANSFORMERS_OFFLINE";
  settings.offline = is_switched_on(settings.offline_variable);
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
