#pragma once

#include <filesystem>

#include "common/files.h"

namespace sfi {

// A server's state folder, locked for this process.
class StateFolder {
 public:
  // Creates the folder if needed, private to the user. Refuses one that another server has locked.
  explicit StateFolder(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  // Returns the file's path, after creating it empty and private to the user if it does not exist.
  std::filesystem::path private_file(const char* name) const;

 private:
  std::filesystem::path path_;
  FileDescriptor lock_;
};

}  // namespace sfi
