#include "measure/disk_speed.h"

#include <atomic>
#include <cstring>

#include "common/error.h"
#include "common/random.h"
#include "common/sizes.h"
#include "kvstore/aligned_memory.h"
#include "kvstore/direct_file.h"
#include "kvstore/io_threads.h"

namespace sfi {
namespace {

constexpr int64_t kTrialFileBytes = 512 * kMiB;
constexpr int64_t kTrialBufferBytes = 32 * kMiB;

// Zero if a read fails.
double read_speed(const DirectFile& file, std::span<std::byte> buffer, int depth, int64_t size) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> has_failed = false;
  const Clock::time_point start = Clock::now();
  {
    IoThreads threads(depth);
    for (int i = 0; i < depth; ++i) {
      threads.run([&, own = buffer.subspan(i * size, size)] {
        for (int64_t at = next.fetch_add(size); at < kTrialFileBytes; at = next.fetch_add(size)) {
          if (!file.read(at, own)) has_failed = true;
        }
      });
    }
  }
  return has_failed ? 0 : kTrialFileBytes / seconds_since(start);
}

}  // namespace

double measure_disk_speed(const std::filesystem::path& folder) {
  const std::unique_ptr<DirectFile> file = DirectFile::temporary(folder);
  const AlignedMemory memory(kTrialBufferBytes);
  const std::span<std::byte> buffer = memory.bytes();
  for (size_t at = 0; at < buffer.size(); at += sizeof(uint64_t)) {
    const uint64_t noise = random_bits(0, at);  // which no disk can compress
    std::memcpy(&buffer[at], &noise, sizeof noise);
  }
  file->reserve(0, kTrialFileBytes);
  for (int64_t at = 0; at < kTrialFileBytes; at += kTrialBufferBytes) {
    if (!file->write(at, buffer)) {
      refuse(
          "cannot write {} in {} to measure the disk: {}. Free some space, or choose another "
          "--kv-dir",
          format_bytes(kTrialFileBytes), folder.string(), system_reason());
    }
  }
  return std::max({read_speed(*file, buffer, 1, 32 * kMiB), read_speed(*file, buffer, 4, 4 * kMiB),
                   read_speed(*file, buffer, 16, kMiB)});
}

}  // namespace sfi
