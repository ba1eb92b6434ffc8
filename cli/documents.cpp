#include "cli/documents.h"

#include <poll.h>
#include <unistd.h>

#include "cli/folder_files.h"
#include "common/files.h"
#include "common/log.h"
#include "common/text_file.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

std::string read_standard_input(const Encoding& encoding) {
  const std::string name = "standard input";
  return decode_text(read_descriptor(STDIN_FILENO, name, kMaxTextBytes), name, encoding).text;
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
std::string read_listed_file(const fs::path& path, const Encoding& encoding) {
  if (std::cmp_greater(fs::file_size(path), kMaxTextBytes)) {
    throw NotText(fmt::format("{} is over {}", path.string(), format_bytes(kMaxTextBytes)));
  }
  return read_text_file(path, encoding);
}

void append_within_limit(std::string& message, const std::string& name, std::string_view text) {
  append_document(message, name, text);
  if (std::ssize(message) > kMaxTextBytes) {
    refuse("with {}, the files pass the limit of {} of text: give fewer", name,
           format_bytes(kMaxTextBytes));
  }
}

void append_folder(std::string& message, const std::string& folder, const FileChoice& files) {
  const size_t before = message.size();
  for (const fs::path& file : list_files(folder, files.excluded)) {
    try {
      append_within_limit(message, file.string(),
                          read_listed_file(file, Encoding::from_flag(files.encoding)));
    } catch (const NotText& error) {
      log_info("skipped: {}", error.what());
    }
  }
  if (message.size() == before)
    refuse("{} holds no text files but hidden, ignored or excluded ones", folder);
}

}  // namespace

std::string compose_message(const FileChoice& files,
                            const std::optional<std::string>& question) try {
  const std::vector<std::string>& paths = files.paths;
  const Encoding encoding = Encoding::from_flag(files.encoding);
  if (paths.empty() && !question) {
    if (::isatty(STDIN_FILENO) != 0) refuse("give a prompt, --file, or text on standard input");
    return read_standard_input(encoding);
  }
  std::string message;
  if (paths.empty() && has_piped_input()) {
    if (const std::string text = read_standard_input(encoding); !text.empty())
      append_within_limit(message, "standard input", text);
  }
  for (const std::string& path : paths) {
    if (path == "-") {
      append_within_limit(message, "standard input", read_standard_input(encoding));
    } else if (fs::is_directory(path)) {
      append_folder(message, path, files);
    } else {
      append_within_limit(message, path, read_text_file(path, encoding));
    }
  }
  return message + decode_text(question.value_or(""), "the prompt").text;
} catch (const fs::filesystem_error& error) {
  refuse("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace sfi
