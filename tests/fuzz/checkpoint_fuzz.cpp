// The input is config.json, a safetensors header, an index (empty for one unsharded file) and then
// the tensors' bytes. The config serves as generation_config.json too.
#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "model/checkpoint.h"
#include "tests/fuzz/target.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

class ScratchFolder {
 public:
  ScratchFolder() { fs::create_directory(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  void write(const char* name, std::string_view bytes) const {
    FileDescriptor(path_ / name, O_WRONLY | O_CREAT | O_TRUNC).write_all(bytes);
  }

 private:
  fs::path path_ = fs::temp_directory_path() / fmt::format("sfi-fuzz-{}", ::getpid());
};

// A header that starts with "{" is given its true size. Any other supplies its own.
std::string safetensors_file(std::string_view header, std::string_view tensors) {
  const uint64_t size = header.size();
  std::string file;
  if (header.starts_with('{')) file.append(reinterpret_cast<const char*>(&size), sizeof size);
  return file.append(header).append(tensors);
}

}  // namespace

void fuzz(std::string_view input) try {
  const std::string_view config_text = take_part(input);
  const std::string_view header = take_part(input);
  const std::string_view index = take_part(input);
  const ScratchFolder folder;
  folder.write("config.json", config_text);
  folder.write(index.empty() ? kWeightsFile : "shard.safetensors", safetensors_file(header, input));
  if (!index.empty()) folder.write(kWeightsIndexFile, index);
  TensorFiles files(folder.path());
  ModelConfig config = load_model_config(folder.path());
  const Json parsed = parse_json(config_text, "generation_config.json");
  read_generation_config({parsed, "generation_config.json"});
  const HostWeights weights = find_weights(config, files);
  expect(weights.at(Role::embedding).values.bytes.size() <= input.size() + header.size(),
         "a tensor lies within its file");
  expect(weights.total_bytes() > 0, "a model has weights");
} catch (const fs::filesystem_error& error) {
  refuse("{}", error.what());  // as Checkpoint does, for a shard's name that is too long, say
}

}  // namespace sfi
