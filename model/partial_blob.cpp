#include "model/partial_blob.h"

#include <fcntl.h>

#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <random>
#include <vector>

#include "common/error.h"
#include "common/machine.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

// Far longer than a living download stays silent.
constexpr std::chrono::hours kAbandonedAfter{1};
constexpr size_t kCopyBytes = size_t{1} << 20;

std::vector<fs::path> partial_files_of(const fs::path& blob) {
  std::vector<fs::path> found;
  for (const fs::path& path : fs::directory_iterator(blob.parent_path())) {
    if (path.extension() == ".incomplete" && path.string().starts_with(blob.string() + "."))
      found.push_back(path);
  }
  return found;
}

// A writer's lock can be trusted only on its own host.
bool is_abandoned(const fs::path& partial, const fs::path& blob) {
  std::error_code gone;
  const fs::file_time_type written = fs::last_write_time(partial, gone);
  if (gone) return false;
  if (fs::file_time_type::clock::now() - written > kAbandonedAfter) return true;
  if (partial.stem().stem() != blob.filename().string() + "." + host_name()) return false;
  try {
    return ::flock(FileDescriptor(partial, O_RDWR).get(), LOCK_EX | LOCK_NB) == 0;
  } catch (const InputError&) {
    return false;  // another user's, or just removed
  }
}

// Another process may have removed it, or another user may own it.
void remove_if_possible(const fs::path& path) { ::unlink(path.c_str()); }

}  // namespace

PartialBlob::PartialBlob(const fs::path& blob)
    : blob_(blob),
      path_(fmt::format("{}.{}.{:08x}.incomplete", blob.string(), host_name(),
                        std::random_device()())),
      file_(path_, O_WRONLY | O_CREAT | O_EXCL) {
  ::flock(file_.get(), LOCK_EX | LOCK_NB);
}

void PartialBlob::resume(int64_t max_bytes, bool will_check_hash) const {
  std::vector<fs::path> abandoned;
  fs::path longest;
  uintmax_t longest_bytes = 0;
  for (const fs::path& other : partial_files_of(blob_)) {
    if (other == path_) continue;
    if (is_abandoned(other, blob_)) {
      abandoned.push_back(other);
    } else if (!will_check_hash) {
      continue;
    }
    std::error_code gone;
    const uintmax_t bytes = fs::file_size(other, gone);
    if (!gone && bytes > longest_bytes && std::cmp_less_equal(bytes, max_bytes)) {
      longest = other;
      longest_bytes = bytes;
    }
  }
  // Any prefix will do, so a failure to read only ends the copy.
  std::ifstream source(longest, std::ios::binary);
  std::string buffer(kCopyBytes, '\0');
  try {
    while (source) {
      source.read(buffer.data(), std::ssize(buffer));
      file_.write_all(std::string_view(buffer).substr(0, source.gcount()));
    }
  } catch (const InputError&) {
    remove_if_possible(path_);  // the disk is full, and the original is still there
    throw;
  }
  for (const fs::path& other : abandoned) remove_if_possible(other);
}

void PartialBlob::publish() const {
  file_.sync();
  // A link never replaces a blob, which another host may have mapped. Not every file system has it.
  if (::link(path_.c_str(), blob_.c_str()) != 0 && errno != EEXIST) fs::rename(path_, blob_);
  yield_to_published();
}

bool PartialBlob::yield_to_published() const {
  // Listing the folder first makes an NFS client forget that the blob was absent.
  const std::vector<fs::path> partials = partial_files_of(blob_);
  if (!fs::exists(blob_)) return false;
  for (const fs::path& partial : partials) remove_if_possible(partial);
  return true;
}

}  // namespace sfi
