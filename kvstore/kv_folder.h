#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "kvstore/page_file.h"

namespace sfi {

// Where one rank keeps its file of pages. Other files there, of other models or of ranks that no
// longer exist, share its budget: they stay until the room is needed.
class KvFolder {
 public:
  // Makes `root`/rank-N, private to the user, and holds it for this process. Files of
  // format 1 are upgraded. Throws InputError.
  KvFolder(const std::filesystem::path& root, int rank, int num_ranks);
  // For pages that go with the process. It leaves the files in `folder` alone.
  explicit KvFolder(const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  bool is_temporary() const { return !lock_; }

  // One file at a time.
  std::unique_ptr<DirectFile> open(const Digest& model, AccessHook hook);
  // Once that file is out of use: it is then one of the others.
  void close() {
    own_file_.clear();
    oldest_use_ = 0;
  }

  // What the disk can still take, less some room for everything else on it.
  int64_t free_bytes() const;
  // Of all files but the one that was opened.
  int64_t other_bytes() const;
  // Cuts the oldest of those short until they take at most `bytes`.
  void trim_others(int64_t bytes) const;
  // Erases pages in them, and in the files of ranks that are now on other hosts. Returns how many
  // there were. Throws InputError.
  int64_t erase_others(const Erasure& erasure);

  // Of every rank under `root`, whether or not a process holds it.
  static std::vector<std::filesystem::path> list_files(const std::filesystem::path& root);

 private:
  // Files that no process is using, oldest first, and the locks that keep it so.
  struct Others {
    std::vector<std::filesystem::path> files;
    std::deque<FileDescriptor> locks;
  };

  // Those in its budget, or all that it can reach.
  Others find_others(bool of_every_rank = false) const;

  std::filesystem::path path_;
  std::optional<FileDescriptor> lock_;
  int rank_ = 0, num_ranks_ = 1;
  std::filesystem::path own_file_;
  int64_t oldest_use_ = 0;  // no page of the other files was last used before this
};

}  // namespace sfi
