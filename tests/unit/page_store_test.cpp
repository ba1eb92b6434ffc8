// Holds the store and the stream to a simple model: a map from each page to the seed of its bytes.
#include <atomic>

#include "kvstore/page_stream.h"
#include "tests/support/checks.h"
#include "tests/support/delays.h"
#include "tests/support/devices.h"
#include "tests/support/random_values.h"
#include "tests/support/temp_folder.h"

namespace sfi::test {
namespace {

const PageLayout kStoreLayout{ModelConfig{.heads = {1, 1, 8}, .layers = std::vector<LayerSpec>(3)}};
// Its blocks end in padding.
const PageLayout kPaddedLayout{
    ModelConfig{.heads = {1, 1, 6}, .layers = std::vector<LayerSpec>(3)}};

struct StoreCase {
  ByTier pages;
  double chance_of_fault = 0;  // of each access to the disk
  bool has_late_copies = false;
  DeviceKind device = plain_device_kind();
  PageLayout layout = kPaddedLayout;
};

class StoreModel {
 public:
  StoreModel(const StoreCase& given, uint64_t seed) : case_(given), random_(seed) { restart(); }

  void step() {
    const int choice = random_.between(0, 99);
    if (choice < 25) add();
    if (choice >= 25 && choice < 35) rewrite();
    if (choice >= 35 && choice < 55) toggle_hold();
    if (choice >= 55 && choice < 65) remove();
    if (choice >= 65 && choice < 80) store_->write_behind(random_.chance(0.5));
    if (choice >= 80 && choice < 99) read_held();
    if (choice == 99) restart();
    forget_lost();
    const ByTier used = store_->num_pages();
    for (const Tier& tier : kTiers) ASSERT_LE(used.*tier.count, case_.pages.*tier.count);
  }

  int64_t num_read = 0, num_lost = 0, num_loaded = 0;

 private:
  struct Known {
    uint64_t seed;
    bool is_held = true, has_name = false;
  };

  std::vector<Bf16> block_of(uint64_t seed, int64_t layer) const {
    return Random(seed * 8 + layer).bf16s(case_.layout.layer_size());
  }

  static bool same(std::span<const Bf16> a, std::span<const Bf16> b) {
    return std::ranges::equal(a, b, {}, &Bf16::bits, &Bf16::bits);
  }

  std::optional<PageId> any_page() {
    if (pages_.empty()) return std::nullopt;
    return std::next(pages_.begin(), random_.between(0, std::ssize(pages_) - 1))->first;
  }

  // A page's name spells its seed.
  void write(PageId id) {
    Known& known = pages_[id] = {next_seed_++};
    for (int64_t layer = 0; layer < case_.layout.num_layers; ++layer)
      upload(*device_, block_of(known.seed, layer),
             store_->pool().block(*store_->offset(id), layer).as<Bf16>());
    known.has_name = random_.chance(0.7);
    store_->close(id, known.has_name);
    PageName name;
    std::memcpy(name.name.data(), &known.seed, sizeof known.seed);
    if (known.has_name) store_->seal({{id}, name, {1}});
  }

  void add() {
    if (std::ssize(pages_) >= pool_pages(store_->capacity())) return;
    const PageId id = next_id_++;
    store_->add({id, 0, random_.between(0, 50) * kPageTokens});
    store_->open({&id, 1});
    write(id);
  }

  void rewrite() {
    const std::optional<PageId> id = any_page();
    if (!id || !pages_[*id].is_held || pages_[*id].has_name) return;
    store_->open({&*id, 1});
    const std::vector<Bf16> block =
        download(*device_, store_->pool().block(*store_->offset(*id), 1).as<Bf16>());
    const uint64_t seed = pages_[*id].seed;
    store_->close(*id, false);
    forget_lost();
    if (!pages_.contains(*id)) return;
    EXPECT_TRUE(same(block, block_of(seed, 1)));
    store_->open({&*id, 1});
    write(*id);
  }

  void toggle_hold() {
    const std::optional<PageId> id = any_page();
    if (!id) return;
    bool& is_held = pages_[*id].is_held;
    is_held ? store_->release(*id) : store_->hold(*id);
    is_held = !is_held;
  }

  void remove() {
    const std::optional<PageId> id = any_page();
    if (!id) return;
    store_->remove(*id);
    pages_.erase(*id);
  }

  // Without faults, only an idle page may be lost.
  void forget_lost() {
    for (const PageId id : store_->take_lost()) {
      EXPECT_TRUE(case_.chance_of_fault > 0 || !pages_.at(id).is_held);
      num_lost += int{pages_.at(id).is_held};
      store_->remove(id);
      pages_.erase(id);
    }
  }

  // Returns the pages whose bytes were wrong.
  std::set<PageId> stream(const std::vector<PageId>& cold) {
    std::set<PageId> wrong;
    const PageLayout& layout = case_.layout;
    const std::vector<PageId> order =
        stream_->start(cold, {0, layout.num_layers}, random_.chance(0.7));
    for (int64_t layer = 0; layer < layout.num_layers && !order.empty(); ++layer) {
      std::vector<Bf16> batch;
      std::vector<ColdRow> rows;
      for (int32_t i = 0; i < std::ssize(order); ++i) {
        const int64_t place = i % stream_->batch_blocks();
        if (place == 0) batch = download(*device_, stream_->next_batch());
        const auto block =
            std::span(batch).subspan(place * layout.block_size(), layout.layer_size());
        if (!same(block, block_of(pages_[order[i]].seed, layer))) wrong.insert(order[i]);
        if (random_.chance(0.5)) rows.push_back({i, 0, random_.between(0, kPageTokens - 1)});
      }
      if (rows.empty()) continue;
      const std::vector<Bf16> fetched = download(*device_, stream_->fetch(rows).data);
      for (size_t i = 0; i < 2 * rows.size(); ++i) {
        const ColdRow& row = rows[i / 2];
        const std::vector<Bf16> block = block_of(pages_[order[row.page]].seed, layer);
        if (!same(std::span(fetched).subspan(i * layout.row_size, layout.row_size),
                  std::span(block).subspan((i % 2 * kPageTokens + row.token) * layout.row_size,
                                           layout.row_size))) {
          wrong.insert(order[row.page]);
        }
      }
    }
    device_->synchronize();
    return wrong;
  }

  // A page either has its own bytes, or is reported lost.
  void read_held() {
    std::vector<PageId> held;
    for (const auto& [id, known] : pages_) {
      if (known.is_held) held.push_back(id);
    }
    store_->warm_up(held);
    std::vector<PageId> cold;
    std::ranges::copy_if(held, std::back_inserter(cold),
                         [&](PageId id) { return !store_->offset(id); });
    EXPECT_EQ(std::ssize(cold), std::max<int64_t>(std::ssize(held) - case_.pages.device, 0));
    std::set<PageId> wrong = stream(cold);
    for (const PageId id : held) {
      for (int64_t layer = 0; layer < case_.layout.num_layers && store_->offset(id); ++layer) {
        const auto block = store_->pool().block(*store_->offset(id), layer).as<Bf16>();
        if (!same(download(*device_, block), block_of(pages_[id].seed, layer))) wrong.insert(id);
      }
    }
    num_read += std::ssize(cold);
    forget_lost();
    for (const PageId id : wrong) EXPECT_FALSE(pages_.contains(id));
  }

  void restart() {
    if (store_ && random_.chance(0.5)) store_->flush();
    stream_.reset();
    store_.reset();
    const AccessHook delay = slow_disk(100);
    const AccessHook hook = [this, delay](Access access) {
      return delay(access) && random_unit(7, ++num_accesses_) >= case_.chance_of_fault;
    };
    store_.emplace(*device_, case_.layout,
                   StoreSettings{case_.pages,
                                 {std::make_shared<KvFolder>(folder_.path(), 0, 1), {}, 1, hook}});
    stream_.emplace(*store_);
    pages_.clear();
    for (const StoredPage& stored : store_->load(0, 1)) {
      Known& known = pages_[stored.page.id] = {0, false, true};
      std::memcpy(&known.seed, stored.name.name.data(), sizeof known.seed);
      ++num_loaded;
    }
  }

  const StoreCase case_;
  Random random_;
  TempFolder folder_;
  std::atomic<uint64_t> num_accesses_ = 0;
  std::unique_ptr<Device> device_ =
      case_.has_late_copies ? with_late_copies(case_.device.make(1)) : case_.device.make(1);
  std::optional<PageStore> store_;
  std::optional<PageStream> stream_;
  std::map<PageId, Known> pages_;
  PageId next_id_ = 0;
  uint64_t next_seed_ = 1;
};

TEST(PageStore, FollowsASimpleModelWithAnyTiers) {
  const std::vector<ByTier> splits{{2, 6, 0}, {2, 0, 6}, {1, 1, 1}, {3, 2, 4}, {12, 3, 70}};
  for (uint64_t seed = 0; seed < 2 * splits.size(); ++seed) {
    SCOPED_TRACE(seed);
    const ByTier& pages = splits[seed / 2];
    StoreModel model({pages, 0, seed % 2 == 0}, seed);
    for (int i = 0; i < 1000 && !HasFailure(); ++i) model.step();
    EXPECT_GT(model.num_read, 10);
    EXPECT_EQ(model.num_loaded > 0, pages.disk > 0);
  }
}

TEST(PageStore, NeverGivesWrongBytesUnreportedWhenTheDiskFailsAtRandom) {
  int64_t num_lost = 0;
  for (uint64_t seed = 0; seed < 3; ++seed) {
    StoreModel model({{2, 2, 20}, 0.02, seed == 0}, seed);
    for (int i = 0; i < 1000 && !HasFailure(); ++i) model.step();
    num_lost += model.num_lost;
  }
  EXPECT_GT(num_lost, 10);
}

TEST(PageStore, FollowsTheModelOnEveryGpu) {
  int num_gpus = 0;
  for (const DeviceKind& kind : device_kinds()) {
    if (!kind.cuda) continue;
    ++num_gpus;
    StoreModel model({{3, 3, 12}, 0, false, kind, kStoreLayout}, 0);
    for (int i = 0; i < 400 && !HasFailure(); ++i) model.step();
    EXPECT_GT(model.num_read, 10);
  }
  if (num_gpus == 0) GTEST_SKIP() << "this build has no CUDA";
}

}  // namespace
}  // namespace sfi::test
