#include "coordinator/jobs/state_folder.h"

#include <fcntl.h>

#include "common/error.h"

namespace sfi {

namespace fs = std::filesystem;

StateFolder::StateFolder(const fs::path& path)
    : path_(make_private_folder(path, "--state-dir")), lock_(private_file("lock"), O_RDWR) {
  if (!lock_.try_lock()) {
    refuse("another server is using {}: stop it, or give this one its own --state-dir",
           path_.string());
  }
}

fs::path StateFolder::private_file(const char* name) const {
  const FileDescriptor file(path_ / name, O_RDWR | O_CREAT, 0600);
  return path_ / name;
}

}  // namespace sfi
