#include "model/safetensors.h"

#include <fmt/ranges.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "common/error.h"
#include "common/sizes.h"
#include "common/utf8.h"

namespace sfi {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::optional<DType> to_dtype(const std::string& name) {
  if (name == "BF16") return DType::bf16;
  if (name == "F16") return DType::f16;
  if (name == "F32") return DType::f32;
  if (name == "F8_E4M3") return DType::fp8;
  return std::nullopt;
}

// A file is the header's size in 8 little-endian bytes, the header, then the data.
std::string_view header_text(std::span<const std::byte> file, const std::string& name) {
  const std::string_view text = as_text(file);
  if (text.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer, not the weights: run `git lfs pull` in its folder", name);
  }
  uint64_t size = 0;
  if (text.size() >= sizeof size) std::memcpy(&size, text.data(), sizeof size);
  if (size > kMaxHeaderBytes) refuse("{} is not a safetensors file: download it again", name);
  if (text.size() < sizeof size + size) {
    refuse("{} is cut off inside its header: download it again", name);
  }
  return text.substr(sizeof size, size);
}

}  // namespace

std::vector<std::string> shard_names(const std::filesystem::path& index_path) {
  const Json index = read_json_file(index_path);
  const JsonField map = JsonField(index, index_path.string()).at("weight_map");
  std::set<std::string> names;
  for (const std::string& tensor : map.keys()) {
    const JsonField name = map.at(tensor);
    if (!stays_inside_folder(name.string())) {
      name.reject_as_not("a file inside the checkpoint's folder");
    }
    names.insert(name.string());
  }
  return {names.begin(), names.end()};
}

TensorFiles::TensorFiles(const std::filesystem::path& folder) : folder_(folder) {
  if (std::filesystem::exists(folder / kWeightsFile)) {
    add_file(folder / kWeightsFile);
  } else if (std::filesystem::exists(folder / kWeightsIndexFile)) {
    for (const std::string& name : shard_names(folder / kWeightsIndexFile)) add_file(folder / name);
  } else {
    refuse("{} holds neither {} nor {}: sfi reads safetensors weights, not GGUF or PyTorch files",
           folder.string(), kWeightsFile, kWeightsIndexFile);
  }
}

void TensorFiles::add_file(const std::filesystem::path& path) {
  const std::span<const std::byte> file =
      files_.emplace_back(std::make_unique<MappedFile>(path))->bytes();
  const std::string_view text = header_text(file, path.string());
  const std::span<const std::byte> data = file.subspan(sizeof(uint64_t) + text.size());
  const Json parsed = parse_json(text, "the header of " + path.string());
  const JsonField header(parsed, path.string());

  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const JsonField tensor = header.at(name);
    Entry entry{.type = tensor.at("dtype").string()};
    for (const JsonField& size : tensor.at("shape").elements()) {
      entry.shape.push_back(size.integer(0, INT64_MAX));
    }
    const std::vector<JsonField> offsets = tensor.at("data_offsets").elements();
    if (offsets.size() != 2) tensor.at("data_offsets").reject("must hold two offsets");
    const int64_t begin = offsets[0].integer(0, INT64_MAX);
    const int64_t end = offsets[1].integer(begin, INT64_MAX);
    if (end > std::ssize(data)) {
      refuse(
          "{} is cut off: tensor {} ends at byte {} of its data, which has {}; download it again",
          path.string(), excerpt(name), end, data.size());
    }
    entry.bytes = data.subspan(begin, end - begin);
    entries_.insert_or_assign(name, std::move(entry));
  }
}

const TensorFiles::Entry& TensorFiles::entry_of(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    refuse(
        "{}: tensor {} is missing, so the weights do not match config.json: use the config that "
        "came with them, or download them again",
        folder_.string(), name);
  }
  return found->second;
}

HostTensor TensorFiles::get(const std::string& name, const std::vector<int64_t>& shape) {
  const Entry& entry = entry_of(name);
  const std::optional<DType> type = to_dtype(entry.type);
  if (!type) {
    refuse(
        "{}: tensor {} is {}, and only BF16, F16, F32 and F8_E4M3 are supported: use a checkpoint "
        "in those types",
        folder_.string(), name, excerpt(entry.type));
  }
  return view(name, shape, *type);
}

HostTensor TensorFiles::get_bytes(const std::string& name, const std::vector<int64_t>& shape) {
  if (const std::string& type = entry_of(name).type; type != "U8") {
    refuse("{}: tensor {} is {}, and must be U8: download the checkpoint again", folder_.string(),
           name, excerpt(type));
  }
  return view(name, shape, DType::int8);
}

HostTensor TensorFiles::view(const std::string& name, const std::vector<int64_t>& shape,
                             DType type) {
  Entry& entry = entries_.at(name);
  if (entry.shape != shape) {
    refuse(
        "{}: tensor {} has shape {}, but config.json implies {}: use the config that came with the "
        "weights",
        folder_.string(), name, excerpt(fmt::format("{}", entry.shape)), shape);
  }
  std::optional<int64_t> bytes = size_of(type);
  for (const int64_t size : shape) bytes = bytes ? checked_product(*bytes, size) : bytes;
  if (bytes != std::ssize(entry.bytes) || entry.bytes.empty()) {
    refuse("{}: tensor {} has {} bytes, which does not fit its shape {}: download it again",
           folder_.string(), name, entry.bytes.size(), shape);
  }
  // Early writers did not pad the header.
  if (reinterpret_cast<uintptr_t>(entry.bytes.data()) % size_of(type) != 0) {
    entry.bytes = keep({entry.bytes.begin(), entry.bytes.end()});
  }
  const int64_t columns = shape.empty() ? 1 : shape.back();
  return {type, std::ssize(entry.bytes) / size_of(type) / columns, columns, entry.bytes};
}

}  // namespace sfi
