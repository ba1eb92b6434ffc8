#pragma once

#include <filesystem>

#include "common/files.h"

namespace sfi {

// A server's folder, held for this process alone.
class StateFolder {
 public:
  // Makes it if need be, private to the user. Refuses one that another server holds.
  explicit StateFolder(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  // Makes it, empty and private to the user, unless it exists.
  std::filesystem::path private_file(const char* name) const;

 private:
  std::filesystem::path path_;
  FileDescriptor lock_;
};

}  // namespace sfi
