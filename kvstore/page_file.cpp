#include "kvstore/page_file.h"

#include <xxhash.h>

#include <bit>
#include <cstring>

#include "kvstore/aligned_memory.h"

namespace sfi {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is the structs' own bytes");

constexpr std::array<char, 8> kMagic{'s', 'f', 'i', '-', 'k', 'v', '\r', '\n'};

struct FileHeader {
  std::array<char, 8> magic;
  uint64_t format;
  FileGeometry geometry;
  Digest model;
};

struct RecordStart {
  Digest name, salt;
  int64_t first_position, used_at;
};

// In a record, this comes after the blocks' checksums.
struct RecordEnd {
  Tenant tenant;
  int64_t is_plain;
};

static_assert(sizeof(FileHeader) == 72 && sizeof(RecordStart) == 80 && sizeof(RecordEnd) == 40);

// The last 8 bytes of a header or a record are the checksum of the bytes before them.
uint64_t checksum_of(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size() - sizeof(uint64_t), seed);
}

void add_checksum(std::span<std::byte> bytes, uint64_t seed) {
  const uint64_t checksum = checksum_of(bytes, seed);
  std::memcpy(bytes.last(sizeof checksum).data(), &checksum, sizeof checksum);
}

bool has_checksum(std::span<const std::byte> bytes, uint64_t seed) {
  const uint64_t checksum = checksum_of(bytes, seed);
  return std::memcmp(bytes.last(sizeof checksum).data(), &checksum, sizeof checksum) == 0;
}

bool is_plausible(const FileGeometry& geometry) {
  const auto within = [](int64_t value, int64_t most) { return value > 0 && value <= most; };
  return within(geometry.num_layers, 1 << 16) && within(geometry.block_bytes, 4 * kGiB) &&
         within(geometry.segment_slots, 1 << 10) && geometry.block_bytes % kDiskAlignment == 0;
}

}  // namespace

uint64_t block_checksum(std::span<const std::byte> block) {
  return XXH3_64bits(block.data(), block.size());
}

int64_t FileGeometry::record_bytes() const {
  return round_up(int64_t{sizeof(RecordStart) + sizeof(RecordEnd)} +
                      (num_layers + 1) * int64_t{sizeof(uint64_t)},
                  kDiskAlignment);
}

std::optional<PageFile> PageFile::from_header(std::unique_ptr<DirectFile> file) {
  const AlignedMemory memory(FileGeometry::kHeaderBytes);
  if (!file->read(0, memory.bytes()) || !has_checksum(memory.bytes(), 0)) return std::nullopt;
  FileHeader header{};
  std::memcpy(&header, memory.bytes().data(), sizeof header);
  if (header.magic != kMagic || header.format > kPageFormat || !is_plausible(header.geometry))
    return std::nullopt;
  return PageFile(std::move(file), header.model, header.geometry);
}

bool PageFile::write_header() const {
  const AlignedMemory memory(FileGeometry::kHeaderBytes);
  const FileHeader header{kMagic, kPageFormat, geometry_, model_};
  std::memcpy(memory.bytes().data(), &header, sizeof header);
  add_checksum(memory.bytes(), 0);
  return file_->write(0, memory.bytes());
}

// Seeds a record's checksum with the model and the slot, so a misplaced record is never valid.
uint64_t PageFile::seed_for(int64_t slot) const {
  return XXH3_64bits_withSeed(model_.data(), model_.size(), slot);
}

std::optional<PageRecord> PageFile::parse_record(int64_t slot,
                                                 std::span<const std::byte> bytes) const {
  if (!has_checksum(bytes, seed_for(slot))) return std::nullopt;
  RecordStart start{};
  std::memcpy(&start, bytes.data(), sizeof start);
  if (start.first_position < 0 || start.first_position >= kMaxPositions) return std::nullopt;
  std::vector<uint64_t> checksums(geometry_.num_layers);
  std::memcpy(checksums.data(), &bytes[sizeof start], checksums.size() * sizeof(uint64_t));
  RecordEnd end{};
  std::memcpy(&end, &bytes[sizeof start + checksums.size() * sizeof(uint64_t)], sizeof end);
  return PageRecord{slot,
                    {start.name, start.salt, end.tenant},
                    start.first_position,
                    {start.used_at, end.is_plain != 0},
                    std::move(checksums)};
}

std::vector<PageRecord> PageFile::read_records() const {
  const int64_t size = geometry_.record_bytes();
  const int64_t file_bytes = file_->size();
  const int64_t last_block = file_bytes - geometry_.block_bytes;
  const AlignedMemory memory(geometry_.segment_slots * size);
  std::vector<PageRecord> records;
  for (int64_t first = 0; geometry_.segment_offset(first) < file_bytes;
       first += geometry_.segment_slots) {
    if (!file_->read(geometry_.record_offset(first), memory.bytes())) continue;
    for (int64_t i = 0; i < geometry_.segment_slots; ++i) {
      if (geometry_.block_offset(first + i, geometry_.num_layers - 1) > last_block) break;
      if (auto record = parse_record(first + i, memory.bytes().subspan(i * size, size)))
        records.push_back(*std::move(record));
    }
  }
  return records;
}

bool PageFile::write_record(const PageRecord& record) const {
  const AlignedMemory memory(geometry_.record_bytes());
  const RecordStart start{record.name.name, record.name.salt, record.first_position, record.use.at};
  const RecordEnd end{record.name.tenant, int{record.use.is_plain}};
  std::memcpy(memory.bytes().data(), &start, sizeof start);
  std::memcpy(&memory.bytes()[sizeof start], record.checksums.data(),
              record.checksums.size() * sizeof(uint64_t));
  std::memcpy(&memory.bytes()[sizeof start + geometry_.num_layers * sizeof(uint64_t)], &end,
              sizeof end);
  add_checksum(memory.bytes(), seed_for(record.slot));
  return file_->write(geometry_.record_offset(record.slot), memory.bytes());
}

bool PageFile::note_use(int64_t slot, const PageUse& use) const {
  const AlignedMemory memory(geometry_.record_bytes());
  if (!file_->read(geometry_.record_offset(slot), memory.bytes())) return false;
  std::optional<PageRecord> record = parse_record(slot, memory.bytes());
  if (!record) return true;
  record->use = use;
  return write_record(*record);
}

bool PageFile::clear_record(int64_t slot) const {
  return file_->write(geometry_.record_offset(slot),
                      AlignedMemory(geometry_.record_bytes()).bytes());
}

bool PageFile::erase_bytes(int64_t offset, int64_t count, bool overwrites) const {
  if (file_->punch(offset, count) || !overwrites) return true;
  const AlignedMemory zeros(std::min(count, 4 * kMiB));
  for (int64_t done = 0; done < count; done += std::ssize(zeros.bytes())) {
    const auto part = zeros.bytes().first(std::min(count - done, std::ssize(zeros.bytes())));
    if (!file_->write(offset + done, part)) return false;
  }
  return true;
}

// The slots from `first` to `end` must lie in one segment.
bool PageFile::erase_slots(int64_t first, int64_t end, bool overwrites) const {
  const int64_t count = end - first;
  if (count == geometry_.segment_slots)
    return erase_bytes(geometry_.segment_offset(first), geometry_.segment_bytes(), overwrites);
  bool done =
      erase_bytes(geometry_.record_offset(first), count * geometry_.record_bytes(), overwrites);
  for (int64_t layer = 0; layer < geometry_.num_layers; ++layer) {
    done &= erase_bytes(geometry_.block_offset(first, layer), count * geometry_.block_bytes,
                        overwrites);
  }
  return done;
}

bool PageFile::erase_all_but(const std::vector<bool>& kept, bool overwrites) const {
  const auto is_kept = [&](int64_t slot) { return slot < std::ssize(kept) && kept[slot]; };
  const int64_t last = std::find(kept.rbegin(), kept.rend(), true).base() - kept.begin();
  const int64_t end = round_up(last, geometry_.segment_slots);
  bool done = file_->size() <= geometry_.segment_offset(end) ||
              file_->truncate(geometry_.segment_offset(end));
  for (int64_t first = 0; first < end; ++first) {
    if (is_kept(first)) continue;
    int64_t next = first + 1;
    while (next % geometry_.segment_slots != 0 && !is_kept(next)) ++next;
    done &= erase_slots(first, next, overwrites);
    first = next - 1;
  }
  return done && file_->sync();
}

}  // namespace sfi
