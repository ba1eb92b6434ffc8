#include "kvstore/page_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "kvstore/aligned_memory.h"
#include "tests/support/checks.h"
#include "tests/support/temp_folder.h"

namespace sfi::test {
namespace {

constexpr FileGeometry kGeometry{3, 8 * kKiB, 4};

PageRecord write_page(const PageFile& file, int64_t slot, unsigned char fill) {
  const AlignedMemory block(kGeometry.block_bytes);
  PageRecord record{slot, {{fill}, {7}}, 512, {1}};
  for (int64_t layer = 0; layer < kGeometry.num_layers; ++layer) {
    std::ranges::fill(block.bytes(), static_cast<std::byte>(fill + layer));
    record.checksums.push_back(block_checksum(block.bytes()));
    EXPECT_TRUE(file.file().write(kGeometry.block_offset(slot, layer), block.bytes()));
  }
  EXPECT_TRUE(file.write_record(record));
  return record;
}

TEST(PageFile, APagePastFourGibibytesActsAsTheFirst) {
  const TempFolder folder;
  const PageFile file(std::make_unique<DirectFile>(folder.path() / "pages"), {1},
                      {3, 8 * kKiB, 1024});
  const int64_t far = 5 * kGiB / kGeometry.slot_bytes();
  const AlignedMemory block(kGeometry.block_bytes);
  for (const int64_t slot : {int64_t{0}, far}) {
    std::ranges::fill(block.bytes(), static_cast<std::byte>(1 + slot % 100));
    ASSERT_TRUE(file.file().write(file.geometry().block_offset(slot, 2), block.bytes()));
    ASSERT_TRUE(file.write_record({slot, {}, 0, {1}, {0, 0, block_checksum(block.bytes())}}));
  }
  const std::vector<PageRecord> records = file.read_records();
  ASSERT_EQ(records.size(), 2);
  EXPECT_EQ(records[1].slot, far);
  for (const PageRecord& record : records) {
    ASSERT_TRUE(file.file().read(file.geometry().block_offset(record.slot, 2), block.bytes()));
    EXPECT_EQ(block_checksum(block.bytes()), record.checksums[2]);
  }
}

TEST(PageFile, RecordsAreValidOnlyForTheirModelAndUntilErased) {
  const TempFolder folder;
  const auto open = [&] { return std::make_unique<DirectFile>(folder.path() / "pages"); };
  const PageFile file(open(), {1}, kGeometry);
  EXPECT_FALSE(PageFile::from_header(open()));
  ASSERT_TRUE(file.write_header());
  for (const int64_t slot : {0, 1, 2, 5, 9}) write_page(file, slot, 10);
  ASSERT_TRUE(file.clear_record(1));
  ASSERT_TRUE(file.erase_all_but({true, true, false, false, false, true}, true));
  const auto has_slot = [](int64_t slot) { return testing::Field(&PageRecord::slot, slot); };
  EXPECT_THAT(PageFile::from_header(open()).value().read_records(),
              testing::ElementsAre(has_slot(0), has_slot(5)));
  EXPECT_THAT(PageFile(open(), {2}, kGeometry).read_records(), testing::IsEmpty());
}

TEST(PageFile, StaysOutOfThePageCache) {
  const TempFolder folder;
  const PageFile file(std::make_unique<DirectFile>(folder.path() / "pages"), {1}, kGeometry);
  const auto num_cached = [&](const char* name) {
    const MappedFile mapped(folder.path() / name);
    std::vector<unsigned char> flags(mapped.bytes().size() / kDiskAlignment + 1);
    ::mincore(const_cast<std::byte*>(mapped.bytes().data()), mapped.bytes().size(), flags.data());
    return std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1) != 0; });
  };
  const FileDescriptor control(folder.write("control", "x"), O_RDONLY);
  EXPECT_EQ(num_cached("control"), 1);
  control.sync();
  ::posix_fadvise(control.get(), 0, 0, POSIX_FADV_DONTNEED);
  if (num_cached("control") > 0) GTEST_SKIP() << "the temporary folder is in memory";
  for (int64_t slot = 0; slot < 8; ++slot) write_page(file, slot, 1);
  ASSERT_EQ(file.read_records().size(), 8);
  EXPECT_EQ(num_cached("pages"), 0);
}

}  // namespace
}  // namespace sfi::test
