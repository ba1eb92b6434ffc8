#include "kvstore/kv_folder.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <charconv>
#include <map>

#include "common/clock.h"
#include "common/error.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRankPrefix = "rank-";
constexpr const char* kExtension = ".sfi-kv";

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    entries.push_back(at->path());
  return entries;
}

std::optional<int> rank_of(const fs::path& folder) {
  const std::string name = folder.filename();
  if (!name.starts_with(kRankPrefix)) return std::nullopt;
  int rank = 0;
  const char* end = name.c_str() + name.size();
  const auto [stop, error] = std::from_chars(name.c_str() + kRankPrefix.size(), end, rank);
  return error == std::errc{} && stop == end ? std::optional(rank) : std::nullopt;
}

int64_t bytes_on_disk(const fs::path& file) {
  struct stat status{};
  return ::lstat(file.c_str(), &status) == 0 ? status.st_blocks * 512 : 0;
}

std::vector<fs::path> page_files_in(const fs::path& folder) {
  std::vector<fs::path> files = entries_of(folder);
  std::erase_if(files, [](const fs::path& file) {
    std::error_code error;
    return file.extension() != kExtension || !fs::is_regular_file(fs::symlink_status(file, error));
  });
  return files;
}

int64_t written_at(const fs::path& file) {
  struct stat status{};
  return ::lstat(file.c_str(), &status) == 0 ? status.st_mtim.tv_sec * 1'000'000'000 : 0;
}

// A file whose pages cannot be told apart goes whole. Lowers `oldest_use` to that of what it keeps.
int64_t erase_in(const fs::path& path, const Erasure& erasure, int64_t& oldest_use) {
  const std::optional<PageFile> file = PageFile::from_header(std::make_unique<DirectFile>(path));
  if (!file && written_at(path) >= erasure.used_before) {
    oldest_use = std::min(oldest_use, written_at(path));
    return 0;
  }
  int64_t num_erased = 0;
  std::vector<bool> kept;
  for (const PageRecord& record : file ? file->read_records() : std::vector<PageRecord>()) {
    kept.resize(record.slot + 1);
    kept.back() = !erasure.takes(record.name, record.use);
    num_erased += int{!kept.back()};
    if (kept.back()) oldest_use = std::min(oldest_use, record.use.at);
  }
  std::error_code error;
  const fs::file_time_type age = fs::last_write_time(path, error);
  const bool done = std::ranges::count(kept, true) > 0 ? file->erase_all_but(kept, true)
                                                       : std::remove(path.c_str()) == 0;
  if (!done) refuse("cannot erase {}: {}", path.string(), system_reason());
  fs::last_write_time(path, age, error);
  return num_erased;
}

// Format 1 did not record a page's use, so its pages count as used now, in the order in which they
// were made. The file is renamed last, so an upgrade that is cut short is done again.
void upgrade(const fs::path& path) {
  const std::string name = path.filename();
  if (!name.starts_with("v1-")) return;
  std::error_code error;
  const fs::file_time_type age = fs::last_write_time(path, error);
  if (const auto file = PageFile::from_header(std::make_unique<DirectFile>(path))) {
    std::vector<PageRecord> records = file->read_records();
    std::ranges::sort(records, std::greater(),
                      [](const PageRecord& record) { return record.use.at; });
    int64_t time = unix_nanoseconds();
    for (int64_t last = 0; PageRecord & record : records) {
      time -= int{std::exchange(last, record.use.at) != record.use.at};
      record.use.at = time;
      file->write_record(record);
    }
    file->write_header();
  }
  fs::last_write_time(path, age, error);
  fs::rename(path, path.parent_path() / fmt::format("v{}{}", kPageFormat, name.substr(2)), error);
}

}  // namespace

KvFolder::KvFolder(const fs::path& folder) : path_(make_private_folder(folder, "--kv-dir")) {}

KvFolder::KvFolder(const fs::path& root, int rank, int num_ranks)
    : path_(make_private_folder(
          make_private_folder(root, "--kv-dir") / fmt::format("{}{}", kRankPrefix, rank),
          "--kv-dir")),
      lock_(std::in_place, path_ / "lock", O_RDWR | O_CREAT, 0600),
      rank_(rank),
      num_ranks_(num_ranks) {
  if (!lock_->try_lock()) {
    refuse("another process keeps its pages in {}: stop it, or give this one its own --kv-dir",
           root.string());
  }
  for (const Others others = find_others(); const fs::path& file : others.files) upgrade(file);
}

std::vector<fs::path> KvFolder::list_files(const fs::path& root) {
  std::vector<fs::path> files;
  for (const fs::path& folder : entries_of(root)) {
    if (rank_of(folder)) std::ranges::copy(page_files_in(folder), std::back_inserter(files));
  }
  std::ranges::sort(files);
  return files;
}

std::unique_ptr<DirectFile> KvFolder::open(const Digest& model, AccessHook hook) {
  if (is_temporary()) return DirectFile::temporary(path_, std::move(hook));
  own_file_ = path_ / fmt::format("v{}-{:02x}{}", kPageFormat,
                                  fmt::join(std::span(model).first(16), ""), kExtension);
  return std::make_unique<DirectFile>(own_file_, std::move(hook));
}

int64_t KvFolder::free_bytes() const {
  std::error_code error;
  const fs::space_info space = fs::space(path_, error);
  if (error) return 0;
  const int64_t spared = std::min(256 * kMiB, static_cast<int64_t>(space.capacity / 8));
  return std::max<int64_t>(static_cast<int64_t>(space.available) - spared, 0);
}

// Where the file system has no locks, only the folders of ranks that do not exist are known to be
// unused.
KvFolder::Others KvFolder::find_others(bool of_every_rank) const {
  Others others;
  if (is_temporary()) return others;
  const auto may_take = [&](const fs::path& folder, int rank) {
    if (rank == rank_) return true;
    const bool is_adopted = rank % num_ranks_ == rank_;
    if (!is_adopted && !of_every_rank) return false;
    try {
      const int lock = others.locks.emplace_back(folder / "lock", O_RDWR | O_CREAT, 0600).get();
      return ::flock(lock, LOCK_EX | LOCK_NB) == 0 || (is_adopted && errno != EWOULDBLOCK);
    } catch (const InputError&) {
      return false;
    }
  };
  std::multimap<fs::file_time_type, fs::path> by_age;
  for (const fs::path& folder : entries_of(path_.parent_path())) {
    const std::optional<int> rank = rank_of(folder);
    if (!rank || !may_take(folder, *rank)) continue;
    for (const fs::path& file : page_files_in(folder)) {
      std::error_code error;
      if (!fs::equivalent(file, own_file_, error))
        by_age.emplace(fs::last_write_time(file, error), file);
    }
  }
  for (const auto& [age, file] : by_age) others.files.push_back(file);
  return others;
}

int64_t KvFolder::other_bytes() const {
  int64_t total = 0;
  for (const Others others = find_others(); const fs::path& file : others.files)
    total += bytes_on_disk(file);
  return total;
}

// A file may have holes, so one cut may not be enough. It keeps its age, so that it goes first
// again.
void KvFolder::trim_others(int64_t bytes) const {
  int64_t excess = other_bytes() - bytes;
  if (excess <= 0) return;
  for (const Others others = find_others(); const fs::path& file : others.files) {
    if (excess <= 0) return;
    const int64_t wanted = bytes_on_disk(file) - excess;
    std::error_code error;
    const fs::file_time_type age = fs::last_write_time(file, error);
    while (!error && wanted > 0 && bytes_on_disk(file) > wanted) {
      const auto size = static_cast<int64_t>(fs::file_size(file, error));
      if (size <= 0) break;
      fs::resize_file(file, std::max<int64_t>(size - bytes_on_disk(file) + wanted, 0), error);
    }
    fs::last_write_time(file, age, error);
    if (wanted <= 0) fs::remove(file, error);
    excess = bytes_on_disk(file) - wanted;
  }
}

// Reading every record is slow, so an expiry does that only when some page is due.
int64_t KvFolder::erase_others(const Erasure& erasure) {
  if (erasure.used_before <= oldest_use_) return 0;
  int64_t num_erased = 0;
  int64_t oldest_use = unix_nanoseconds();
  for (const Others others = find_others(true); const fs::path& file : others.files) {
    if (erasure.is_expiry() && file.filename().string().starts_with("v1-")) {
      upgrade(file);
    } else {
      num_erased += erase_in(file, erasure, oldest_use);
    }
  }
  oldest_use_ = oldest_use;
  return num_erased;
}

}  // namespace sfi
