// From files, folders and standard input to one message.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "documents/document.h"

namespace sfi {

struct FileChoice {
  std::vector<std::string> paths;
  std::vector<std::string> excluded;  // from folders
  std::optional<std::string> encoding;
  bool keeps_html = false;
  int64_t max_convert_seconds = kDefaultConvertSeconds;
};

struct UserMessage {
  struct File {
    std::string name;
    size_t begin = 0, size = 0;  // in `text`
  };

  std::string text;
  std::vector<File> files;
  std::string question;

  // Throws `error`. If that says the prompt is too long, the largest files are added to it, with
  // the sizes that `count_tokens` gives.
  [[noreturn]] void explain(const InputError& error,
                            const std::function<int64_t(std::string_view)>& count_tokens) const;
};

// Returns the text of a file in any format, and logs what could not be read of it.
std::string read_document_file(const std::string& path, const FileChoice& choice);

// The files first, each under its path, and the question last. "-" is standard input, which is also
// read when there is no file; with no question either, it is the whole message. In a folder, a
// binary that is no document is skipped and logged. Any other file that cannot be read is refused.
UserMessage compose_message(const FileChoice& files, const std::optional<std::string>& question);

}  // namespace sfi
