#pragma once

#include <functional>
#include <span>

#include "common/files.h"

namespace sfi {

enum class Access : uint8_t { read, write };

// Runs before each access, on its thread. It may delay it, or fail it by returning false.
using AccessHook = std::function<bool(Access)>;

// A file, private to the user, that stays out of the page cache. Addresses, offsets and sizes are
// multiples of kDiskAlignment. Safe from any thread.
class DirectFile {
 public:
  // Makes it unless it exists. Throws InputError.
  explicit DirectFile(const std::filesystem::path& path, AccessHook hook = {});
  // One with no name, which goes with the process however that ends.
  static std::unique_ptr<DirectFile> temporary(const std::filesystem::path& folder,
                                               AccessHook hook = {});

  // These return false on failure, and leave the reason in errno.
  bool read(int64_t offset, std::span<std::byte> to) const;
  bool write(int64_t offset, std::span<const std::byte> from) const;
  // Gives the space back, after which it reads as zeros. Not every file system can.
  bool punch(int64_t offset, int64_t bytes) const;
  bool truncate(int64_t bytes) const;
  bool sync() const;

  // A hint, so that the range lies in one piece on the disk.
  void reserve(int64_t offset, int64_t bytes) const;
  int64_t size() const { return file_.size(); }
  int64_t allocated_bytes() const;

 private:
  bool transfer(Access access, int64_t offset, std::byte* bytes, int64_t count) const;

  FileDescriptor file_;
  AccessHook hook_;
  bool is_direct_;
};

}  // namespace sfi
