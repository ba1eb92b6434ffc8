// Files and descriptors. Failures throw InputError, naming the path and the system's reason.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace sfi {

class FileDescriptor {
 public:
  FileDescriptor(const std::filesystem::path& path, int flags, unsigned permissions = 0666);
  // Takes over an open descriptor. `name` is for messages.
  FileDescriptor(int descriptor, const char* name) : path_(name), descriptor_(descriptor) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor();

  int get() const { return descriptor_; }
  int64_t size() const;
  void write_all(std::string_view bytes) const;
  // Waits until what was written is on the disk.
  void sync() const;
  // Takes an exclusive lock. It retries for 3 seconds, since a killed holder may still be exiting.
  bool try_lock() const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// A whole file, mapped read-only, so that processes on a host share its memory.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<std::byte*>(address_), size_}; }
  // Releases the resident pages. They are read from the file again on the next access.
  void let_go() const;

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

// Reads to the end of a file, pipe or terminal. `name` is for messages.
std::string read_descriptor(int descriptor, const std::string& name, int64_t max_bytes);

std::string read_file(const std::filesystem::path& path, int64_t max_bytes);

// Creates the folder, private to the user, unless it exists. Returns its canonical path. An error
// message suggests `flag` as the way to choose another folder.
std::filesystem::path make_private_folder(const std::filesystem::path& path, std::string_view flag);

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Whether `name` is a relative path that cannot leave the folder it is joined to.
bool stays_inside_folder(std::string_view name);

// The text of `errno`.
std::string system_reason();

}  // namespace sfi
