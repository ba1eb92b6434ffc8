// The format of stored pages. docs/formats.md describes its bytes.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kvstore/direct_file.h"
#include "kvstore/page_layout.h"
#include "kvstore/page_name.h"

namespace sfi {

inline constexpr uint64_t kPageFormat = 2;

// A header, then segments: a record for each slot, then blocks as [layer][slot].
struct FileGeometry {
  static constexpr int64_t kHeaderBytes = kDiskAlignment;

  int64_t num_layers = 0;
  int64_t block_bytes = 0;
  int64_t segment_slots = 0;

  static FileGeometry of(const PageLayout& layout) {
    return {layout.num_layers, layout.block_bytes(), layout.segment_pages()};
  }
  bool operator==(const FileGeometry&) const = default;

  int64_t record_bytes() const;
  int64_t slot_bytes() const { return record_bytes() + num_layers * block_bytes; }
  int64_t segment_bytes() const { return segment_slots * slot_bytes(); }
  // Of the segment that holds `slot`.
  int64_t segment_offset(int64_t slot) const {
    return kHeaderBytes + slot / segment_slots * segment_bytes();
  }
  int64_t record_offset(int64_t slot) const {
    return segment_offset(slot) + slot % segment_slots * record_bytes();
  }
  int64_t block_offset(int64_t slot, int64_t layer) const {
    return segment_offset(slot) + segment_slots * record_bytes() +
           (layer * segment_slots + slot % segment_slots) * block_bytes;
  }
};

// Describes the page in a slot, and is written after the page's blocks. A later process treats a
// slot with no valid record as empty.
struct PageRecord {
  int64_t slot = 0;
  PageName name;
  int64_t first_position = 0;
  PageUse use;  // its time is zero for a page with no name, whose record is not written
  std::vector<uint64_t> checksums;  // by layer
};

uint64_t block_checksum(std::span<const std::byte> block);

// One model's pages on one rank. Safe from any thread, for different slots.
class PageFile {
 public:
  // `model` is the KV's identity.
  PageFile(std::unique_ptr<DirectFile> file, const Digest& model, const FileGeometry& geometry)
      : file_(std::move(file)), model_(model), geometry_(geometry) {}
  // Reads the model and the geometry from the file's header. Empty if the header is damaged or of a
  // later format. Format 1 differs only in that its records have zeros for the tenant and
  // `is_plain`.
  static std::optional<PageFile> from_header(std::unique_ptr<DirectFile> file);

  const DirectFile& file() const { return *file_; }
  const FileGeometry& geometry() const { return geometry_; }

  // Returns the valid records whose blocks lie inside the file.
  std::vector<PageRecord> read_records() const;

  // These return false on failure, and leave the reason in errno.
  bool write_header() const;
  bool write_record(const PageRecord& record) const;
  // Updates a page's last use. Does nothing if the slot has no valid record.
  bool note_use(int64_t slot, const PageUse& use) const;
  bool clear_record(int64_t slot) const;
  // Frees the disk space of every slot not marked in `kept`, including those past its end. If the
  // file system cannot punch holes, it writes zeros if `overwrites`, and otherwise leaves the
  // bytes.
  bool erase_all_but(const std::vector<bool>& kept, bool overwrites) const;

 private:
  std::optional<PageRecord> parse_record(int64_t slot, std::span<const std::byte> bytes) const;
  bool erase_slots(int64_t first, int64_t end, bool overwrites) const;
  bool erase_bytes(int64_t offset, int64_t count, bool overwrites) const;
  uint64_t seed_for(int64_t slot) const;

  std::unique_ptr<DirectFile> file_;
  Digest model_;
  FileGeometry geometry_;
};

}  // namespace sfi
