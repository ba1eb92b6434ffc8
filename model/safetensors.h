// The tensors of a checkpoint folder, from one safetensors file or from shards.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/files.h"
#include "common/json.h"
#include "common/numbers.h"

namespace sfi {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

// A row-major matrix in host memory. A vector has one row.
struct HostTensor {
  DType type = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  std::span<const std::byte> bytes;
  int scale_shift = kScalePerRow;

  // Not of a matrix as the checkpoint stores it, whose scales are another tensor.
  Scales scales() const { return Scales::of(type, bytes.data(), rows, columns, scale_shift); }
  HostTensor slice(int64_t first_row, int64_t num_rows) const {
    const int64_t row_bytes = size_of(type, columns);
    return {type, num_rows, columns, bytes.subspan(first_row * row_bytes, num_rows * row_bytes)};
  }
};

class TensorFiles {
 public:
  // Maps the files and checks every header.
  explicit TensorFiles(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  bool contains(const std::string& name) const { return entries_.contains(name); }

  // Of a tensor that it contains.
  const std::vector<int64_t>& shape_of(const std::string& name) const {
    return entries_.at(name).shape;
  }

  // See MappedFile::let_go.
  void let_go() const {
    for (const auto& file : files_) file->let_go();
  }

  // Refuses a tensor that is missing, or whose type or shape is wrong. The bytes are aligned for
  // their type, and valid while this object lives. All dimensions but the last become rows.
  HostTensor get(const std::string& name, const std::vector<int64_t>& shape);
  // The same for a tensor in U8, which is given as if it were in int8.
  HostTensor get_bytes(const std::string& name, const std::vector<int64_t>& shape);
  // For a small tensor that is derived from a stored one, and must live as long.
  std::span<const std::byte> keep(std::vector<std::byte> bytes) {
    return copies_.emplace_back(std::move(bytes));
  }

 private:
  struct Entry {
    std::string type;
    std::vector<int64_t> shape;
    std::span<const std::byte> bytes;
  };

  void add_file(const std::filesystem::path& path);
  const Entry& entry_of(const std::string& name) const;
  HostTensor view(const std::string& name, const std::vector<int64_t>& shape, DType type);

  std::filesystem::path folder_;
  std::vector<std::unique_ptr<MappedFile>> files_;
  std::vector<std::vector<std::byte>> copies_;
  std::map<std::string, Entry> entries_;
};

// The distinct shard names in a model.safetensors.index.json, checked to stay inside its folder.
std::vector<std::string> shard_names(const std::filesystem::path& index_path);

}  // namespace sfi
