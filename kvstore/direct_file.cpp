#include "kvstore/direct_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "common/ids.h"

namespace sfi {

DirectFile::DirectFile(const std::filesystem::path& path, AccessHook hook)
    : file_(path, O_RDWR | O_CREAT | O_NOFOLLOW, 0600),
      hook_(std::move(hook)),
      is_direct_(::fcntl(file_.get(), F_SETFL, O_DIRECT) == 0) {}

std::unique_ptr<DirectFile> DirectFile::temporary(const std::filesystem::path& folder,
                                                  AccessHook hook) {
  const std::filesystem::path path = folder / new_id("temporary-");
  auto file = std::make_unique<DirectFile>(path, std::move(hook));
  ::unlink(path.c_str());
  return file;
}

bool DirectFile::transfer(Access access, int64_t offset, std::byte* bytes, int64_t count) const {
  if (hook_ && !hook_(access)) {
    errno = EIO;
    return false;
  }
  for (int64_t done = 0; done < count;) {
    const ssize_t moved = access == Access::read
                              ? ::pread(file_.get(), bytes + done, count - done, offset + done)
                              : ::pwrite(file_.get(), bytes + done, count - done, offset + done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved == 0) errno = ENODATA;
    if (moved <= 0) return false;
    done += moved;
  }
  if (is_direct_) return true;
  // Only what has reached the disk can leave the cache.
  if (access == Access::write && !sync()) return false;
  ::posix_fadvise(file_.get(), offset, count, POSIX_FADV_DONTNEED);
  return true;
}

bool DirectFile::read(int64_t offset, std::span<std::byte> to) const {
  return transfer(Access::read, offset, to.data(), std::ssize(to));
}

bool DirectFile::write(int64_t offset, std::span<const std::byte> from) const {
  return transfer(Access::write, offset, const_cast<std::byte*>(from.data()), std::ssize(from));
}

bool DirectFile::punch(int64_t offset, int64_t bytes) const {
  return ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) == 0;
}

bool DirectFile::truncate(int64_t bytes) const { return ::ftruncate(file_.get(), bytes) == 0; }

bool DirectFile::sync() const { return ::fdatasync(file_.get()) == 0; }

void DirectFile::reserve(int64_t offset, int64_t bytes) const {
  ::fallocate(file_.get(), 0, offset, bytes);
}

int64_t DirectFile::allocated_bytes() const {
  struct stat status{};
  return ::fstat(file_.get(), &status) == 0 ? status.st_blocks * 512 : 0;
}

}  // namespace sfi
