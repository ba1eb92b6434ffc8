#include "cli/documents.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>

#include "cli/gitignore.h"
#include "common/files.h"
#include "common/log.h"
#include "common/text_file.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

void add_rules_of(const fs::path& folder, IgnoreRules& rules) {
  const fs::path file = folder / ".gitignore";
  if (fs::is_regular_file(file)) rules.add(folder, read_text_file(file));
}

IgnoreRules rules_above(const fs::path& folder) {
  std::vector<fs::path> ancestors;
  for (fs::path at = folder; !fs::exists(at / ".git"); ancestors.push_back(at)) {
    if (at == at.parent_path()) return {};
    at = at.parent_path();
  }
  IgnoreRules rules;
  std::for_each(ancestors.rbegin(), ancestors.rend(),
                [&](const fs::path& ancestor) { add_rules_of(ancestor, rules); });
  return rules;
}

// `folder` is absolute; `shown` is the same as the user wrote it.
void walk(const fs::path& folder, const fs::path& shown, IgnoreRules rules,
          std::vector<fs::path>& files) {
  add_rules_of(folder, rules);
  std::vector<fs::directory_entry> entries{fs::directory_iterator(folder),
                                           fs::directory_iterator()};
  std::sort(entries.begin(), entries.end());
  for (const fs::directory_entry& entry : entries) {
    const fs::path name = entry.path().filename();
    const bool is_folder = fs::is_directory(entry.symlink_status());
    if (name == ".git" || rules.ignores(entry.path(), is_folder)) continue;
    if (is_folder) {
      walk(entry.path(), shown / name, rules, files);
    } else if (fs::is_regular_file(entry.symlink_status())) {
      files.push_back((shown / name).lexically_normal());
    } else {
      log_info("skipped: {} is a link or a special file", (shown / name).string());
    }
  }
}

std::string read_standard_input() {
  const std::string name = "standard input";
  return decode_text(read_descriptor(STDIN_FILENO, name, kMaxTextBytes), name);
}

// Launchers and scripts leave a pipe open that nobody writes to, so this does not wait for long.
bool has_piped_input() {
  constexpr int kWaitMilliseconds = 500;
  if (::isatty(STDIN_FILENO) != 0) return false;
  pollfd input{STDIN_FILENO, POLLIN};
  if (::poll(&input, 1, kWaitMilliseconds) != 0) return (input.revents & POLLIN) != 0;
  log_info("standard input is silent, and is not read: add --file - to wait for it");
  return false;
}

// A file past the limit cannot be used as text, so a folder's is passed over as a binary is.
std::string read_listed_file(const fs::path& path) {
  if (std::cmp_greater(fs::file_size(path), kMaxTextBytes)) {
    throw NotText(fmt::format("{} is over {}", path.string(), format_bytes(kMaxTextBytes)));
  }
  return read_text_file(path);
}

void append_within_limit(std::string& message, const std::string& name, std::string_view text) {
  append_document(message, name, text);
  if (std::ssize(message) > kMaxTextBytes) {
    refuse("with {}, the files pass the limit of {} of text: give fewer", name,
           format_bytes(kMaxTextBytes));
  }
}

void append_folder(std::string& message, const std::string& folder) {
  const size_t before = message.size();
  for (const fs::path& file : list_files(folder)) {
    try {
      append_within_limit(message, file.string(), read_listed_file(file));
    } catch (const NotText& error) {
      log_info("skipped: {}", error.what());
    }
  }
  if (message.size() == before) refuse("{} holds no text files that .gitignore allows", folder);
}

}  // namespace

std::vector<fs::path> list_files(const fs::path& folder) {
  const fs::path absolute = fs::canonical(folder);
  std::vector<fs::path> files;
  walk(absolute, folder, rules_above(absolute), files);
  return files;
}

std::string compose_message(const std::vector<std::string>& paths,
                            const std::optional<std::string>& question) try {
  if (paths.empty() && !question) {
    if (::isatty(STDIN_FILENO) != 0) refuse("give a prompt, --file, or text on standard input");
    return read_standard_input();
  }
  std::string message;
  if (paths.empty() && has_piped_input()) {
    if (const std::string text = read_standard_input(); !text.empty())
      append_within_limit(message, "standard input", text);
  }
  for (const std::string& path : paths) {
    if (path == "-") {
      append_within_limit(message, "standard input", read_standard_input());
    } else if (fs::is_directory(path)) {
      append_folder(message, path);
    } else {
      append_within_limit(message, path, read_text_file(path));
    }
  }
  return message + decode_text(question.value_or(""), "the prompt");
} catch (const fs::filesystem_error& error) {
  refuse("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace sfi
