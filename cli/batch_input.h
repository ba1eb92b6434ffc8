#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/files.h"
#include "common/json.h"
#include "common/sha256.h"
#include "common/text_file.h"

namespace sfi {

struct BatchLine {
  std::string custom_id;
  std::string_view text;  // JSON
  Digest digest;          // of what it asks, however that is spaced
};

// A file of OpenAI's batch lines.
class BatchInput {
 public:
  // Refuses, by its number, a line that is not JSON or has no `custom_id` of its own. "-" is
  // standard input.
  BatchInput(const std::string& path, const Encoding& encoding, const JsonLimits& limits);

  // Lines whose prompts start alike are neighbours; the order is otherwise the file's.
  const std::vector<BatchLine>& lines() const { return lines_; }

 private:
  std::string_view read(const std::string& path, const Encoding& encoding);

  // A large file stays on the disk, unless it must be converted.
  std::optional<MappedFile> mapped_;
  std::string converted_;
  std::vector<BatchLine> lines_;
};

}  // namespace sfi
