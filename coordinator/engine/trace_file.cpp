#include "coordinator/engine/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/log.h"

namespace sfi {
namespace {

constexpr std::string_view kTraceEnd = "\n]\n";

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& path, int num_ranks, int64_t max_bytes)
    : file_(std::in_place, path, O_WRONLY | O_CREAT | O_TRUNC), max_bytes_(max_bytes) {
  std::string names;
  for (int rank = 0; rank < num_ranks; ++rank) {
    names += fmt::format(
        R"({0}{{"ph":"M","name":"process_name","pid":{1},"args":{{"name":"rank {2}"}}}})",
        rank == 0 ? "[\n" : ",\n", rank + 1, rank);
  }
  append(names);
}

void TraceFile::append(const std::string& entries) {
  if (::lseek(file_->get(), size_, SEEK_SET) < 0)
    refuse("cannot seek in the trace ({}): give --trace an ordinary file", system_reason());
  file_->write_all(entries + std::string(kTraceEnd));
  size_ += std::ssize(entries);
}

void TraceFile::add(int rank, std::span<const TraceEvent> events) try {
  if (!file_ || events.empty()) return;
  const auto microseconds = [](Clock::duration time) {
    return std::chrono::duration<double, std::micro>(time).count();
  };
  std::string entries;
  for (const TraceEvent& event : events) {
    entries += fmt::format(
        ",\n"
        R"({{"ph":"X","name":"{0}","pid":{1},"tid":{1},"ts":{2:.3f},"dur":{3:.3f})",
        name_of(event.phase), rank + 1, microseconds(event.start - origin_),
        microseconds(event.end - event.start));
    if (event.sent.num_messages > 0 || event.num_pairs > 0) {
      entries += fmt::format(
          R"(,"args":{{"ring_bytes":{},"gather_bytes":{},"messages":{},"attended_pairs":{}}})",
          event.sent.ring_bytes, event.sent.gather_bytes, event.sent.num_messages, event.num_pairs);
    }
    entries += '}';
  }
  if (size_ + std::ssize(entries) + std::ssize(kTraceEnd) > max_bytes_)
    refuse("it has reached its limit of {}", format_bytes(max_bytes_));
  append(entries);
} catch (const InputError& error) {
  log_warning("the trace ends here: {}", error.what());
  if (!file_) return;
  // A partial write may have overwritten the closing bracket, so restore it.
  if (::pwrite(file_->get(), kTraceEnd.begin(), kTraceEnd.size(), size_) < 0 ||
      ::ftruncate(file_->get(), size_ + std::ssize(kTraceEnd)) != 0)
    log_warning("its last entry may be cut short: {}", system_reason());
  file_.reset();
}

}  // namespace sfi
