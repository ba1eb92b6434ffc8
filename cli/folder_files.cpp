#include "cli/folder_files.h"

#include <algorithm>

#include "cli/gitignore.h"
#include "common/child_process.h"
#include "common/files.h"
#include "common/log.h"
#include "common/machine.h"
#include "common/text_file.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

std::string first_line_of(std::string_view text) {
  return std::string(text.substr(0, text.find_first_of("\r\n")));
}

// Git alone can resolve its settings, with their includes. Empty if it is not set, or Git is
// absent.
std::string configured_ignore_file(const fs::path& folder) {
  return first_line_of(
      run_child({"git", "-C", folder, "config", "--path", "--get", "core.excludesFile"}).output);
}

fs::path global_ignore_file(const fs::path& top) {
  if (const std::string configured = configured_ignore_file(top); !configured.empty())
    return top / configured;
  return fs::path(environment_variable("XDG_CONFIG_HOME").value_or(home_folder() / ".config")) /
         "git/ignore";
}

// In a submodule or a linked work tree, .git is a file that says where the folder is.
fs::path git_folder_of(const fs::path& top) {
  constexpr std::string_view kLabel = "gitdir: ";
  fs::path folder = top / ".git";
  if (fs::is_regular_file(folder)) {
    if (const std::string line = first_line_of(read_file(folder, kMiB)); line.starts_with(kLabel))
      folder = top / line.substr(kLabel.size());
  }
  const fs::path common = folder / "commondir";
  return fs::is_regular_file(common) ? folder / first_line_of(read_file(common, kMiB)) : folder;
}

void add_file(const fs::path& folder, const fs::path& file, IgnoreRules& rules) {
  if (fs::is_regular_file(file)) rules.add(folder, read_file(file, kMaxTextBytes));
}

// Later rules win.
void add_rules_of(const fs::path& folder, IgnoreRules& rules) {
  if (fs::exists(folder / ".git")) {
    add_file(folder, global_ignore_file(folder), rules);
    add_file(folder, git_folder_of(folder) / "info/exclude", rules);
  }
  add_file(folder, folder / ".gitignore", rules);
}

IgnoreRules rules_above(const fs::path& folder) {
  IgnoreRules rules;
  std::vector<fs::path> ancestors;
  for (fs::path at = folder; !fs::exists(at / ".git"); ancestors.push_back(at)) {
    if (at == at.parent_path()) {
      add_file(folder, global_ignore_file(folder), rules);
      return rules;
    }
    at = at.parent_path();
  }
  std::for_each(ancestors.rbegin(), ancestors.rend(),
                [&](const fs::path& ancestor) { add_rules_of(ancestor, rules); });
  return rules;
}

struct Walk {
  IgnoreRules excluded;
  std::vector<fs::path> files, hidden;

  // `folder` is absolute; `shown` is the same as the user wrote it.
  void visit(const fs::path& folder, const fs::path& shown, IgnoreRules rules) {
    add_rules_of(folder, rules);
    std::vector<fs::directory_entry> entries{fs::directory_iterator(folder),
                                             fs::directory_iterator()};
    std::sort(entries.begin(), entries.end());
    for (const fs::directory_entry& entry : entries) {
      const fs::path name = entry.path().filename();
      const bool is_folder = fs::is_directory(entry.symlink_status());
      if (name == ".git" || rules.ignores(entry.path(), is_folder) ||
          excluded.ignores(entry.path(), is_folder))
        continue;
      if (name.native().starts_with('.')) {
        hidden.push_back(shown / name);
      } else if (is_folder) {
        visit(entry.path(), shown / name, rules);
      } else if (fs::is_regular_file(entry.symlink_status())) {
        files.push_back((shown / name).lexically_normal());
      } else {
        log_info("skipped: {} is a link or a special file", (shown / name).string());
      }
    }
  }
};

}  // namespace

std::vector<fs::path> list_files(const fs::path& folder, const std::vector<std::string>& excluded) {
  const fs::path absolute = fs::canonical(folder);
  Walk walk;
  for (const std::string& line : excluded) walk.excluded.add(absolute, line);
  walk.visit(absolute, folder, rules_above(absolute));
  if (!walk.hidden.empty()) {
    log_info("skipped: {} hidden file(s) or folder(s), such as {}; --file sends one by name",
             walk.hidden.size(), walk.hidden.front().string());
  }
  return walk.files;
}

}  // namespace sfi
