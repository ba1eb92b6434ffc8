#include "worker/slow/sketcher.h"

#include "worker/slow/step_tables.h"

namespace sfi {

Traffic Sketcher::extend(Sequence& sequence, int32_t length, const Range& layers) {
  const PageLayout& layout = pool_.layout();
  const Candidates candidates(sequence.options(), length);
  if (!candidates.drops_some()) return {};
  const auto end = std::min<int64_t>({sequence.admission.most_sketched, length / kPageTokens,
                                      ceil_div(candidates.end, kPageTokens)});
  // The decoding rank stages what all ranks send, so only a few ranks get a full share.
  const int64_t bytes =
      communicator_.tuning().sketched_bytes_at_once * std::min(communicator_.size(), 4);
  const int64_t step = std::max<int64_t>(bytes / (layers.count * layout.layer_bytes()), 1);
  std::vector<int32_t> pages;
  for (int32_t page = sequence.num_sketched; page < end; ++page) {
    SketchPage::Progress& made =
        sequence.sketch_pages.at(places_.num_pool_pages(page + 1) - 1)->progress[page];
    const PageId id = sequence.table.pages()[page].id;
    if (made.page == id && made.num_layers >= layers.end()) continue;  // for another sequence
    made = {id, layers.end()};
    pages.push_back(page);
  }
  const Traffic before = communicator_.traffic();
  for (int64_t first = 0; first < std::ssize(pages); first += step) {
    add_pages(sequence, std::span(pages).subspan(first, std::min(step, std::ssize(pages) - first)),
              layers.times(layout.num_kv_heads));
  }
  if (layers.end() == layout.num_layers) sequence.num_sketched = static_cast<int32_t>(end);
  return communicator_.traffic() - before;
}

void Sketcher::add_pages(const Sequence& sequence, std::span<const int32_t> pages,
                         const Range& lists) {
  const int rank = communicator_.rank();
  const bool decodes = rank == sequence.decoding_rank();
  const int64_t size = places_.layout.size();
  std::vector<std::vector<int32_t>> by_owner(communicator_.size());
  for (const int32_t page : pages) by_owner[sequence.table.pages()[page].owner].push_back(page);

  if (!decodes) {
    std::vector<int64_t> targets(by_owner[rank].size() * lists.count);
    if (targets.empty()) return;
    for (int64_t i = 0; i < std::ssize(targets); ++i) targets[i] = i * size;
    make(sequence, by_owner[rank], lists, targets, staging_.resize(std::ssize(targets) * size));
    const Transfer sent{sequence.decoding_rank(), staging_.span().as<std::byte>()};
    communicator_.exchange({&sent, 1}, {});
    return;
  }

  std::vector<int64_t> own_targets;
  std::vector<KvMove> arrivals;
  Blocks blocks;
  for (int owner = 0; owner < communicator_.size(); ++owner) {
    for (const int32_t page : by_owner[owner]) {
      for (auto list = static_cast<int32_t>(lists.first); list < lists.end(); ++list) {
        const int64_t to = places_.offset(sequence.sketch_page_offsets.data(), page, list);
        if (owner == rank) {
          own_targets.push_back(to);
        } else {
          arrivals.push_back({std::ssize(arrivals) * size, to});
        }
      }
    }
    blocks.add(std::ssize(arrivals) * size - blocks.total());
  }
  const DeviceSpan<Bf16> pool = pool_.layer(0).data;
  make(sequence, by_owner[rank], lists, own_targets, pool);
  if (arrivals.empty()) return;
  const DeviceSpan<Bf16> staging = staging_.resize(blocks.total());
  std::vector<Transfer> receives;
  for (int owner = 0; owner < communicator_.size(); ++owner) {
    if (blocks.size(owner) > 0)
      receives.push_back({owner, blocks.of(staging, owner).as<std::byte>()});
  }
  communicator_.exchange({}, receives);
  // Each sketch is copied as if its halves were a key and a value.
  device_.copy_kv({size / 2, KvRows::packed(staging, size / 2), KvRows::packed(pool, size / 2),
                   moves_.assign(arrivals)});
}

void Sketcher::make(const Sequence& sequence, std::span<const int32_t> pages, const Range& lists,
                    std::span<const int64_t> targets, DeviceSpan<Bf16> to) {
  const PageLayout& layout = pool_.layout();
  std::vector<KvMove> warm, cold;
  std::vector<ColdRow> cold_rows;
  auto target = targets.begin();
  for (const int32_t page : pages) {
    const std::optional<int64_t> streamed = index_in_stream(sequence.page_offsets[page]);
    for (int64_t list = lists.first; list < lists.end(); ++list, ++target) {
      if (!streamed) {
        warm.push_back({sequence.page_offsets[page] + layout.row_offset(list, 0), *target});
        continue;
      }
      cold.push_back({std::ssize(cold_rows) * 2 * layout.row_size, *target});
      for (int32_t token = 0; token < kPageTokens; ++token) {
        cold_rows.push_back({static_cast<int32_t>(*streamed),
                             static_cast<int32_t>(list % layout.num_kv_heads), token});
      }
    }
  }
  if (!warm.empty())
    device_.sketch({heads_, pool_.layer(0), layout.row_size, to, moves_.assign(warm)});
  if (cold.empty()) return;
  const KvRows fetched = stream_.fetch(cold_rows);
  device_.sketch({heads_, fetched, fetched.head_stride, to, moves_.assign(cold)});
}

}  // namespace sfi
