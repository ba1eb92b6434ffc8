#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "kvstore/page_file.h"

namespace sfi {

// The folder with one rank's page file. The "other" files, of other models or of ranks that no
// longer exist, count against the same budget, and are kept until their space is needed.
class KvFolder {
 public:
  // Makes `root`/rank-N, private to the user, and holds it for this process. Files of
  // format 1 are upgraded. Throws InputError.
  KvFolder(const std::filesystem::path& root, int rank, int num_ranks);
  // A folder for a temporary page file. The files already in `folder` are left alone.
  explicit KvFolder(const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }
  bool is_temporary() const { return !lock_; }

  // Opens the page file for `model`. Only one file may be open at a time.
  std::unique_ptr<DirectFile> open(const Digest& model, AccessHook hook);
  // Call this when the open file is no longer used. It then counts as one of the other files.
  void close() {
    own_file_.clear();
    oldest_use_ = 0;
  }

  // What the disk can still take, less some room for everything else on it.
  int64_t free_bytes() const;
  // The disk space that the other files take.
  int64_t other_bytes() const;
  // Truncates the other files, oldest first, until they take at most `bytes`.
  void trim_others(int64_t bytes) const;
  // Erases the matching pages in the other files, and in those of ranks that have moved to other
  // hosts. Returns the number of pages erased. Throws InputError.
  int64_t erase_others(const Erasure& erasure);

  // The page files of every rank under `root`, whether or not a process is using them.
  static std::vector<std::filesystem::path> list_files(const std::filesystem::path& root);

 private:
  // Files that no process is using, oldest first, and the locks that keep it so.
  struct Others {
    std::vector<std::filesystem::path> files;
    std::deque<FileDescriptor> locks;
  };

  // The files in this rank's budget, or with `of_every_rank` all that no process is using.
  Others find_others(bool of_every_rank = false) const;

  std::filesystem::path path_;
  std::optional<FileDescriptor> lock_;
  int rank_ = 0, num_ranks_ = 1;
  std::filesystem::path own_file_;
  int64_t oldest_use_ = 0;  // no page of the other files was last used before this
};

}  // namespace sfi
