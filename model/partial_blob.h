// A file of the Hub's cache while it is being downloaded.
#pragma once

#include <cstdint>
#include <filesystem>

#include "common/files.h"

namespace sfi {

// Hosts may share a cache on a file system whose locks do not reach from one host to another. So
// no two processes write the same file: each has its own BLOB.HOST.RANDOM.incomplete, and resumes
// by copying another's. The file stays behind if the download fails.
class PartialBlob {
 public:
  // Starts empty.
  explicit PartialBlob(const std::filesystem::path& blob);

  const std::filesystem::path& path() const { return path_; }
  const FileDescriptor& file() const { return file_; }

  // Copies the longest other download of at most `max_bytes`, then removes the abandoned ones. One
  // that is still being written may show gaps from another host, so it is used only if the caller
  // `will_check_hash`.
  void resume(int64_t max_bytes, bool will_check_hash) const;

  // Makes it the blob, unless another process was first, and removes every partial file.
  void publish() const;

  // Whether another process has published the blob. If so, every partial file is removed.
  bool yield_to_published() const;

 private:
  std::filesystem::path blob_;
  std::filesystem::path path_;
  FileDescriptor file_;
};

}  // namespace sfi
