// A timeline of all ranks in Chrome's JSON trace format, which Perfetto opens.
#pragma once

#include <optional>

#include "common/files.h"
#include "worker/timeline.h"

namespace sfi {

// One thread at a time may use it.
class TraceFile {
 public:
  static constexpr int64_t kMaxBytes = 256 * kMiB;

  // Throws InputError.
  TraceFile(const std::filesystem::path& path, int num_ranks, int64_t max_bytes = kMaxBytes);

  // The file closes, with a warning, when it reaches its size limit or a write fails.
  bool is_open() const { return file_.has_value(); }
  // The events' times must be on rank 0's clock. The file is valid JSON after each call.
  void add(int rank, std::span<const TraceEvent> events);

 private:
  void append(const std::string& entries);

  std::optional<FileDescriptor> file_;
  int64_t max_bytes_;
  int64_t size_ = 0;  // without the closing bracket
  Clock::time_point origin_ = Clock::now();
};

}  // namespace sfi
