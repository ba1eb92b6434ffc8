#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sfi {

// Where keys come from: the file, else the flag, else SFI_API_KEY. Throws InputError.
struct ApiKey {
  std::optional<std::string> given;
  std::optional<std::string> file;

  // One for each line of the file. Empty only if no source is set.
  std::vector<std::string> read_for_server() const;
  // Empty if there is none.
  std::string read_for_client() const;
};

}  // namespace sfi
