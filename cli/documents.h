// From files, folders and standard input to one message.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sfi {

struct FileChoice {
  std::vector<std::string> paths;
  std::vector<std::string> excluded;  // from folders
  std::optional<std::string> encoding;
};

// The files first, each under its path, and the question last. "-" is standard input, which is also
// read when there is no file; with no question either, it is the whole message. A folder's binaries
// are skipped and logged; one that was named is refused.
std::string compose_message(const FileChoice& files, const std::optional<std::string>& question);

}  // namespace sfi
