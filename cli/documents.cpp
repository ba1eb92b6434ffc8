#include "cli/documents.h"

#include <fmt/ranges.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "cli/folder_files.h"
#include "common/files.h"
#include "common/log.h"
#include "common/utf8.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStandardInput = "standard input";

std::string read_standard_input() {
  return read_descriptor(STDIN_FILENO, kStandardInput, kMaxTextBytes);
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

std::string text_of_document(std::string_view bytes, const std::string& name,
                             const FileChoice& choice) {
  Document document = read_document(bytes, name,
                                    {.encoding = Encoding::from_flag(choice.encoding),
                                     .keeps_html = choice.keeps_html,
                                     .max_seconds = choice.max_convert_seconds});
  for (const std::string& warning : document.warnings) log_warning("{}", warning);
  return std::move(document.text);
}

// Names the few files that `size_of` finds largest, among the many that have most bytes.
std::string list_largest(std::vector<UserMessage::File> files, const auto& size_of,
                         const auto& describe) {
  constexpr size_t kMostMeasured = 24, kMostListed = 8;
  std::ranges::stable_sort(files, std::greater(), &UserMessage::File::size);
  files.resize(std::min(files.size(), kMostMeasured));
  std::multimap<int64_t, std::string, std::greater<>> by_size;
  for (const UserMessage::File& file : files) by_size.emplace(size_of(file), file.name);
  std::vector<std::string> entries;
  for (const auto& [size, name] : by_size) {
    if (entries.size() < kMostListed)
      entries.push_back(fmt::format("{} ({})", name, describe(size)));
  }
  return fmt::format("The largest files are {}. Leave some out, as with --exclude",
                     fmt::join(entries, ", "));
}

std::string list_largest_in_bytes(const UserMessage& message) {
  return list_largest(
      message.files, [](const UserMessage::File& file) { return file.size; }, format_bytes);
}

void append_within_limit(UserMessage& message, const std::string& name, std::string_view text) {
  const size_t begin = message.text.size();
  append_document(message.text, name, text);
  message.files.push_back({name, begin, message.text.size() - begin});
  if (std::ssize(message.text) > kMaxTextBytes) {
    refuse("with {}, the files pass the limit of {} of text. {}", name, format_bytes(kMaxTextBytes),
           list_largest_in_bytes(message));
  }
}

// Gives nothing for a file that is no document.
std::optional<std::string> read_listed_file(const fs::path& path, const FileChoice& choice) try {
  if (path.filename().native().starts_with("~$"))
    throw NotText(path.string() + " is Office's lock on an open file");
  if (std::cmp_greater(fs::file_size(path), kMaxTextBytes) && !has_document_extension(path))
    throw NotText(fmt::format("{} is over {}", path.string(), format_bytes(kMaxTextBytes)));
  return read_document_file(path, choice);
} catch (const NotText& error) {
  log_info("skipped: {}", error.what());
  return std::nullopt;
} catch (const InputError& error) {
  refuse("{}. To leave it out of the folder, use --exclude", error.what());
}

void append_folder(UserMessage& message, const std::string& folder, const FileChoice& choice) {
  const size_t num_before = message.files.size();
  for (const fs::path& file : list_files(folder, choice.excluded)) {
    if (const auto text = read_listed_file(file, choice)) append_within_limit(message, file, *text);
  }
  if (message.files.size() == num_before)
    refuse("{} holds no text files or documents but hidden, ignored or excluded ones", folder);
}

}  // namespace

void UserMessage::explain(const InputError& error,
                          const std::function<int64_t(std::string_view)>& count_tokens) const {
  if (files.size() < 2 || !(error.code().ends_with("_exceeded") || error.code() == "too_large"))
    throw InputError(error);
  std::string largest;
  try {
    largest = list_largest(
        files,
        [&](const File& file) {
          return count_tokens(std::string_view(text).substr(file.begin, file.size));
        },
        [](int64_t count) { return fmt::format("{} tokens", count); });
  } catch (const InputError&) {  // a file is too large even to count
    largest = list_largest_in_bytes(*this);
  }
  refuse("{}. {}", error.what(), largest);
}

std::string read_document_file(const std::string& path, const FileChoice& choice) {
  return text_of_document(read_file(path, kMaxTextBytes), path, choice);
}

UserMessage compose_message(const FileChoice& files,
                            const std::optional<std::string>& question) try {
  const std::vector<std::string>& paths = files.paths;
  UserMessage message;
  if (paths.empty() && !question) {
    if (::isatty(STDIN_FILENO) != 0) refuse("give a prompt, --file, or text on standard input");
    message.text =
        decode_text(read_standard_input(), kStandardInput, Encoding::from_flag(files.encoding))
            .text;
    message.question = shortened(message.text, kKiB);
    return message;
  }
  if (paths.empty() && has_piped_input()) {
    if (const std::string text = text_of_document(read_standard_input(), kStandardInput, files);
        !text.empty())
      append_within_limit(message, kStandardInput, text);
  }
  for (const std::string& path : paths) {
    if (path == "-") {
      append_within_limit(message, kStandardInput,
                          text_of_document(read_standard_input(), kStandardInput, files));
    } else if (fs::is_directory(path)) {
      append_folder(message, path, files);
    } else {
      append_within_limit(message, path, read_document_file(path, files));
    }
  }
  message.question = decode_text(question.value_or(""), "the prompt").text;
  message.text += message.question;
  return message;
} catch (const fs::filesystem_error& error) {
  refuse("cannot read {}: {}", error.path1().string(), error.code().message());
}

}  // namespace sfi
