#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "common/files.h"
#include "coordinator/http/http.h"

namespace sfi {

// A file of OpenAI's batch results, which a killed run's successor carries on. Throws InputError.
class BatchOutput {
 public:
  using Digests = std::unordered_map<std::string, std::string>;  // by custom_id

  // Refuses a file that holds anything else, or that another run is writing.
  explicit BatchOutput(const std::filesystem::path& path);

  // Returns the ids whose answers still hold. It drops a line that was cut off, and the errors of
  // requested ids. Answers that have another digest move to a file beside this one.
  std::unordered_set<std::string> keep_current(const Digests& requested);

  static std::string line_for(const std::string& custom_id, const std::string& digest,
                              const HttpResponse& response);
  // They are on the disk when it returns.
  void append(const std::string& lines);

 private:
  struct Line {
    std::string_view text;
    std::string custom_id;
    std::string digest;  // empty in the files of releases that wrote none
    bool is_answer;
  };

  void rewrite(const std::vector<std::string_view>& lines);

  std::filesystem::path path_;
  std::unique_ptr<FileDescriptor> file_;
  bool is_regular_ = false;
  std::optional<MappedFile> before_;
  std::vector<Line> lines_;  // of that
};

}  // namespace sfi
