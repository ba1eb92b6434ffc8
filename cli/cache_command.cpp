#include <fmt/chrono.h>

#include <cstdio>

#include "cli/commands.h"
#include "cli/default_folders.h"
#include "common/utf8.h"
#include "kvstore/kv_folder.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

std::string describe(const fs::path& path) {
  const std::optional<PageFile> file = PageFile::from_header(std::make_unique<DirectFile>(path));
  if (!file) return "damaged, or of a later format";
  const std::vector<PageRecord> records = file->read_records();
  if (records.empty()) return "0 pages";
  const PageRecord& newest = *std::ranges::max_element(
      records, {}, [](const PageRecord& record) { return record.use.at; });
  return fmt::format("{} pages, {} tokens, {}, last used {:%F %R} UTC", records.size(),
                     std::ssize(records) * kPageTokens,
                     format_bytes(std::ssize(records) * file->geometry().slot_bytes()),
                     fmt::gmtime(static_cast<std::time_t>(newest.use.at / 1'000'000'000)));
}

}  // namespace

void cache_command(const CacheSettings& settings) {
  const fs::path root = settings.folder.value_or(default_kv_folder());
  const std::vector<fs::path> files = KvFolder::list_files(root);
  const auto print = [](const std::string& line) { std::puts(printable(line).c_str()); };
  if (files.empty()) {
    print("no pages are stored in " + root.string());
  } else if (settings.action == "show") {
    for (const fs::path& file : files) print(fmt::format("{}: {}", file.string(), describe(file)));
  } else {
    print(
        fmt::format("erased {} pages in {}", KvFolder(root, 0, 1).erase_others({}), root.string()));
    if (const std::vector<fs::path> left = KvFolder::list_files(root); !left.empty())
      refuse("another process is using {}: stop it, and erase again", left.front().string());
  }
}

}  // namespace sfi
