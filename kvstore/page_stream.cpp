#include "kvstore/page_stream.h"

#include <cstring>
#include <map>

namespace sfi {
namespace {

DeviceSpan<Bf16> aligned_for_disk(DeviceArray<std::byte>& memory, int64_t bytes) {
  const DeviceBytes all = memory.resize(bytes + kDiskAlignment);
  const auto address = reinterpret_cast<int64_t>(all.address());
  return all.subspan(round_up(address, kDiskAlignment) - address, bytes).as<Bf16>();
}

}  // namespace

PageStream::PageStream(PageStore& store)
    : store_(store),
      tiers_(store.cold_tiers()),
      device_(tiers_.device),
      num_staged_(store.buffers().num_staged),
      staging_(aligned_for_disk(memory_, store.buffers().bytes.device)),
      reader_(tiers_, staging_on_host_.empty() ? StreamBuffers::kStreamReads : num_staged_,
              staging_on_host_) {}

std::vector<PageId> PageStream::start(std::span<const PageId> pages, const Range& layers,
                                      bool will_fetch) {
  reader_.start(store_.locate_for_stream(pages), layers.first, layers.count);
  first_layer_ = layers.first;
  keeps_layer_ = will_fetch && reader_.batches_per_layer() <= num_staged_;
  copies_.clear();
  num_recycled_ = num_given_ = 0;
  std::vector<PageId> order;
  order.reserve(pages.size());
  for (const ColdPage& page : reader_.pages()) order.push_back(page.id);
  return order;
}

DeviceSpan<Bf16> PageStream::staged(int64_t batch) const {
  const int64_t size = tiers_.batch_blocks * tiers_.layout.block_size();
  return staging_.subspan(batch % num_staged_ * size, size);
}

void PageStream::recycle_buffers(int64_t first_kept) {
  const int64_t end = staging_on_host_.empty() ? std::ssize(copies_) : first_kept;
  while (num_recycled_ < end && device_.is_done(copies_[num_recycled_])) {
    reader_.recycle();
    ++num_recycled_;
  }
}

void PageStream::copy_next() {
  const std::vector<const std::byte*> blocks = reader_.take();
  const DeviceBytes to = staged(std::ssize(copies_)).as<std::byte>();
  const int64_t bytes = tiers_.layout.block_bytes();

  copies_.push_back(device_.run_aside([&] {
    for (int64_t begin = 0, end = 1; begin < std::ssize(blocks); begin = end++) {
      while (end < std::ssize(blocks) && blocks[end] == blocks[end - 1] + bytes) ++end;
      const int64_t count = (end - begin) * bytes;
      const DeviceBytes place = to.subspan(begin * bytes, count);
      if (device_.host_view(place).data() != blocks[begin])
        device_.copy_in({blocks[begin], static_cast<size_t>(count)}, place);
    }
  }));
}

// A copy follows all that was queued before it, so it may overwrite any batch that has been given.
DeviceSpan<const Bf16> PageStream::next_batch() {
  const int64_t batch = num_given_++;
  const int64_t first_kept = keeps_layer_ ? batch - batch % reader_.batches_per_layer() : batch;
  while (true) {
    recycle_buffers(first_kept);
    const bool is_due = std::ssize(copies_) <= batch;
    if (is_due ? reader_.has_started()
               : std::ssize(copies_) < first_kept + num_staged_ && reader_.has_arrived()) {
      copy_next();
    } else if (is_due) {
      std::this_thread::sleep_for(Seconds(20e-6));  // for an earlier copy to free its buffer
    } else {
      break;
    }
  }
  device_.join(copies_[batch]);
  return staged(batch);
}

KvRows PageStream::fetch(std::span<const ColdRow> rows) {
  const int64_t row_size = tiers_.layout.row_size;
  const KvRows packed = KvRows::packed(fetched_.resize(std::ssize(rows) * 2 * row_size), row_size);
  if (keeps_layer_) {
    fetch_staged(rows, packed);
  } else {
    fetch_again(rows, packed);
  }
  return packed;
}

void PageStream::fetch_staged(std::span<const ColdRow> rows, const KvRows& to) {
  const PageLayout& layout = tiers_.layout;
  const int64_t first_block = (num_given_ - reader_.batches_per_layer()) * tiers_.batch_blocks;
  std::vector<KvMove> moves;
  moves.reserve(rows.size());
  for (const auto& [page, kv_head, token] : rows) {
    const int64_t block = (first_block + page) % (num_staged_ * tiers_.batch_blocks);
    moves.push_back({block * layout.block_size() + layout.row_offset(kv_head, token),
                     std::ssize(moves) * to.head_stride});
  }
  device_.copy_kv(
      {layout.row_size, KvRows::paged(staging_, layout.row_size), to, moves_.assign(moves)});
}

// The rows are packed on the host, so that only they cross to the device.
void PageStream::fetch_again(std::span<const ColdRow> rows, const KvRows& to) {
  const PageLayout& layout = tiers_.layout;
  std::map<int32_t, std::vector<int64_t>> by_page;
  for (int64_t i = 0; i < std::ssize(rows); ++i) by_page[rows[i].page].push_back(i);
  std::vector<ColdPage> pages;
  std::vector<const std::vector<int64_t>*> wanted;
  for (const auto& [page, indexes] : by_page) {
    pages.push_back(reader_.pages()[page]);
    wanted.push_back(&indexes);
  }
  const int64_t value_offset = KvRows::paged({}, layout.row_size).value_offset;
  std::vector<Bf16> packed(to.data.size());
  const auto pack = [&](size_t page, int64_t /*layer*/, std::span<const std::byte> block) {
    for (const int64_t i : *wanted[page]) {
      const int64_t key = layout.row_offset(rows[i].kv_head, rows[i].token);
      for (const int64_t half : {0, 1}) {
        std::memcpy(&packed[i * to.head_stride + half * to.value_offset],
                    &block[(key + half * value_offset) * sizeof(Bf16)],
                    layout.row_size * sizeof(Bf16));
      }
    }
  };
  const int64_t host_bytes = tiers_.reads.host_bytes;
  store_.reader().scan(std::move(pages),
                       first_layer_ + (num_given_ - 1) / reader_.batches_per_layer(), 1, pack);
  tiers_.reads.host_bytes = host_bytes;  // those blocks were not moved
  upload(device_, packed, to.data);
}

}  // namespace sfi
