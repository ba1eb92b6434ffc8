#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/files.h"
#include "common/text_file.h"
#include "coordinator/batches/batch_lines.h"

namespace sfi {

// A file of OpenAI's batch lines.
class BatchInput {
 public:
  // Refuses what split_batch does. "-" is standard input.
  BatchInput(const std::string& path, const Encoding& encoding, const JsonLimits& limits);

  const std::vector<BatchLine>& lines() const { return lines_; }

 private:
  std::string_view read(const std::string& path, const Encoding& encoding);

  // A large file stays on the disk, unless it must be converted.
  std::optional<MappedFile> mapped_;
  std::string converted_;
  std::vector<BatchLine> lines_;
};

}  // namespace sfi
