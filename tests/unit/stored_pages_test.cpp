// Pages across restarts of the engine.
#include <fstream>

#include "kvstore/kv_identity.h"
#include "tests/support/answers.h"

namespace sfi::test {
namespace {

namespace fs = std::filesystem;

class StoredPages : public testing::Test {
 protected:
  static constexpr int64_t kNumPages = 8;

  static SequenceRequest document(uint64_t seed = 0, std::string_view salt = "") {
    SequenceRequest request = tiny_request(Mode::sfi, kNumPages * kPageTokens + 9, 12, seed);
    request.settings.sampling.logprobs = true;
    return with_names(request, salt);
  }

  ClusterSettings cluster(int num_ranks = 2, int64_t device_pages = 12) const {
    return {.num_ranks = num_ranks,
            .pool_pages = device_pages,
            .disk_pages = 12,
            .kv_dir = folder_.path()};
  }

  // Starts an engine, checks its answer, and stops it.
  static int64_t cached_pages(const ClusterSettings& settings,
                              const SequenceRequest& request = document(),
                              const Checkpoint& model = tiny_model()) {
    const auto actual = generate(model, settings, request);
    expect_same_answer(*actual, *generate(model, {}, request));
    return actual->outcome.cached_tokens / kPageTokens;
  }

  std::vector<fs::path> files(const std::string& within = "") const {
    std::vector<fs::path> found;
    for (const fs::path& path : fs::recursive_directory_iterator(folder_.path() / within)) {
      if (path.extension() == ".sfi-kv") found.push_back(path);
    }
    return found;
  }

  void alter(int64_t offset, const char* rank = "rank-1") const {
    std::fstream file(files(rank).at(0), std::ios::in | std::ios::out | std::ios::binary);
    const auto byte = static_cast<char>(file.seekg(offset).get() ^ 1);
    file.seekp(offset).put(byte);
  }

  int64_t num_nonzero_bytes() const {
    int64_t count = 0;
    for (const fs::path& path : files())
      count += std::ranges::count_if(read_file(path, kGiB), [](char byte) { return byte != 0; });
    return count;
  }

  const FileGeometry geometry_ = FileGeometry::of(PageLayout(tiny_model().config()));
  TempFolder folder_;
};

TEST_F(StoredPages, ComeBackToAnyTier) {
  EXPECT_EQ(cached_pages(cluster()), 0);
  EXPECT_EQ(cached_pages(cluster()), kNumPages);
  EXPECT_EQ(cached_pages(cluster(2, 3)), kNumPages);
  EXPECT_EQ(cached_pages(cluster(), document(0, "another tenant")), 0);
}

TEST_F(StoredPages, OfOneRankDeletedAreRecomputedAlone) {
  cached_pages(cluster());
  fs::remove(files("rank-0").at(0));
  EXPECT_EQ(cached_pages(cluster()), kNumPages / 2);
  EXPECT_EQ(cached_pages(cluster()), kNumPages);
}

TEST_F(StoredPages, CutShortAreMisses) {
  cached_pages(cluster());
  fs::resize_file(files("rank-1").at(0), geometry_.block_offset(2, geometry_.num_layers - 1) + 100);
  EXPECT_EQ(cached_pages(cluster()), kNumPages - 2);
  EXPECT_EQ(cached_pages(cluster()), kNumPages);
}

TEST_F(StoredPages, WithOneBitAlteredAreRecomputedWhereverThatIsFound) {
  cached_pages(cluster());
  for (const int64_t device_pages : {12, 3}) {
    for (const int64_t offset : {geometry_.block_offset(3, 0) + 5, geometry_.block_offset(1, 1),
                                 geometry_.record_offset(2) + 40}) {
      alter(offset);
      EXPECT_THAT(cached_pages(cluster(2, device_pages)),
                  testing::AnyOf(kNumPages - 1, kNumPages - 2));
      EXPECT_EQ(cached_pages(cluster()), kNumPages);
    }
  }
}

TEST_F(StoredPages, OutliveADamagedHeader) {
  cached_pages(cluster());
  alter(20);
  EXPECT_EQ(cached_pages(cluster()), kNumPages);
}

TEST_F(StoredPages, OutOfReachOfAnotherNumberOfRanksAreMissesAndStay) {
  cached_pages(cluster());
  ClusterSettings alone = cluster(1);
  alone.disk_pages = 2 * kNumPages + 1;
  EXPECT_EQ(cached_pages(alone, document(1)), 0);
  EXPECT_EQ(cached_pages(cluster()), kNumPages);
  EXPECT_EQ(cached_pages(cluster(3)), 4);  // pages 0, 1, 6 and 7 fall to the same ranks
  EXPECT_EQ(cached_pages(cluster(3)), kNumPages);
}

TEST_F(StoredPages, OfAChangedCheckpointUnderTheSameNameAreMissesAndStay) {
  TinyCheckpoint tiny;
  cached_pages(cluster(), document(), tiny.load());
  const size_t byte = tiny.header["model.layers.0.self_attn.k_proj.weight"]["data_offsets"][0];
  for (const int64_t expected : {int64_t{0}, kNumPages}) {
    tiny.data[byte] ^= 1;
    tiny.save();
    EXPECT_EQ(cached_pages(cluster(), document(), tiny.load()), expected);
  }
}

TEST(KvIdentity, FollowsAllThatChangesThePages) {
  const TinyCheckpoint tiny;
  const auto identity = [&](const std::optional<std::string>& scaling, KvType type,
                            int threads = 1) {
    const Checkpoint model(tiny.folder.path(), scaling, type);
    return kv_identity(model.config(), model.weights(), threads);
  };
  const Digest plain = identity({}, KvType::bf16);
  EXPECT_EQ(identity({}, KvType::bf16, 3), plain);
  EXPECT_NE(identity({}, KvType::int8), plain);
  EXPECT_NE(identity(R"({"rope_type": "linear", "factor": 1.001})", KvType::bf16), plain);
  const Checkpoint other = TinyCheckpoint(Json{{"rms_norm_eps", 0.01}}).load();
  EXPECT_NE(kv_identity(other.config(), other.weights(), 1), plain);
}

TEST_F(StoredPages, OfNewPromptsReplaceTheOldestOnAFullDiskTier) {
  for (uint64_t seed = 0; seed < 4; ++seed) cached_pages(cluster(), document(seed));
  EXPECT_EQ(cached_pages(cluster(), document(3)), kNumPages);
  EXPECT_EQ(cached_pages(cluster(), document(1)), kNumPages);
  EXPECT_EQ(cached_pages(cluster(), document(0)), 0);
}

TEST_F(StoredPages, GiveWayFromTheEndOfTheirPromptAfterARestart) {
  ClusterSettings full = cluster(1);
  full.disk_pages = kNumPages;
  cached_pages(full);
  cached_pages(full, with_names(tiny_request(Mode::sfi, 2 * kPageTokens + 9, 2, 1)));
  EXPECT_EQ(cached_pages(full, with_names(tiny_request(Mode::sfi, 6 * kPageTokens + 9, 2))), 6);
}

TEST_F(StoredPages, PastAGapAreKeptWhileItIsFilledOnAFullDisk) {
  ClusterSettings full = cluster(1, 4);
  full.disk_pages = kNumPages;
  cached_pages(full);
  for (const int64_t slot : {0, 1}) alter(geometry_.record_offset(slot), "rank-0");
  full.disk_pages = kNumPages - 1;
  EXPECT_EQ(cached_pages(full), kNumPages - 2);
}

TEST_F(StoredPages, PastALongGapStayOnTheirRanks) {
  with_engine(tiny_model(), cluster(), [](Engine& engine) {
    generate_all(engine, {tiny_request(Mode::dense, 9, 1), document()});  // so it starts on rank 1
  });
  for (const char* rank : {"rank-0", "rank-1"}) {
    for (const int64_t slot : {0, 1, 2}) alter(geometry_.record_offset(slot), rank);
  }
  EXPECT_EQ(cached_pages(cluster()), 2);
}

TEST_F(StoredPages, InHighSlotsOutliveASmallerBudgetThatHoldsThem) {
  ClusterSettings settings = cluster(1);
  settings.disk_pages = 2 * kNumPages;
  for (const char* salt : {"a", "b"}) cached_pages(settings, document(0, salt));
  settings.disk_pages = kNumPages;
  EXPECT_EQ(cached_pages(settings, document(0, "b")), kNumPages);
}

TEST_F(StoredPages, AreWrittenAsFastAsLargeChunksFillThem) {
  ClusterSettings settings = cluster(1, 34);
  settings.host_pages = settings.disk_pages = 200;
  settings.engine.scheduler.max_chunk_rows = 32 * kPageTokens;
  with_engine(tiny_model(), settings, [](Engine& engine) {
    const auto recorder = std::make_shared<Recorder>();
    int64_t num_written = 0;
    recorder->on_each = [&](const GeneratedToken&) {
      num_written = engine.status().ranks[0].num_pages.disk;
      return true;
    };
    engine.submit({{with_names(tiny_request(Mode::dense, 96 * kPageTokens + 1, 3)), recorder}});
    recorder->wait();
    EXPECT_GE(num_written, 88);
  });
}

TEST_F(StoredPages, OfAnEarlierEngineInTheProcessCountAsStored) {
  cached_pages(cluster(1));
  KvFolder folder(folder_.path(), 0, 1);
  const int64_t stored = folder.other_bytes();
  folder.open(kv_identity(tiny_model().config(), tiny_model().weights(), 1), {});
  EXPECT_LT(folder.other_bytes(), stored);
  folder.close();
  EXPECT_EQ(folder.other_bytes(), stored);
}

TEST_F(StoredPages, InAFolderThatAnotherProcessHoldsAreLeftAlone) {
  cached_pages(cluster());
  const KvFolder held(folder_.path(), 1, 2);
  KvFolder other(folder_.path(), 0, 1);
  other.trim_others(0);
  other.erase_others({});
  EXPECT_EQ(files("rank-0").size(), 0);
  EXPECT_EQ(files("rank-1").size(), 1);
}

TEST_F(StoredPages, OfOtherModelsShareTheBudget) {
  for (const double epsilon : {1e-3, 1e-4, 1e-5})
    cached_pages(cluster(1), document(), TinyCheckpoint(Json{{"rms_norm_eps", epsilon}}).load());
  const int64_t bytes = KvFolder(folder_.path(), 0, 1).other_bytes();
  EXPECT_LE(bytes, 12 * geometry_.slot_bytes() + 16 * kKiB);
  EXPECT_GT(bytes, 9 * geometry_.slot_bytes());
}

TEST_F(StoredPages, OfOneSaltOrOfAllAreErasedInEveryFile) {
  const Checkpoint other = TinyCheckpoint(Json{{"rms_norm_eps", 0.01}}).load();
  ClusterSettings settings = cluster(3);
  settings.disk_pages = 40;
  for (const char* salt : {"a", "b"}) {
    cached_pages(settings, document(0, salt));
    cached_pages(settings, document(0, salt), other);
  }
  settings.num_ranks = 2;
  const auto before = static_cast<double>(num_nonzero_bytes());
  with_engine(tiny_model(), settings, [&](Engine& engine) {
    EXPECT_EQ(engine.erase_idle_pages({.salt = PageNames::salt_of("a")}), 2 * kNumPages);
    EXPECT_NEAR(static_cast<double>(num_nonzero_bytes()) / before, 0.5, 0.01);
    EXPECT_EQ(engine.erase_idle_pages({}), 2 * kNumPages);
    EXPECT_LT(num_nonzero_bytes(), 200);
  });
}

TEST_F(StoredPages, AFolderServesOneProcessAndIsPrivate) {
  fs::permissions(folder_.path(), fs::perms::all);
  cached_pages(cluster());
  EXPECT_EQ(fs::status(folder_.path()).permissions(), fs::perms::all);  // it is not ours
  EXPECT_EQ(fs::status(folder_.path() / "rank-0").permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(files().at(0)).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  const KvFolder held(folder_.path(), 0, 1);
  EXPECT_THAT(refusal([&] { KvFolder(folder_.path(), 0, 1); }),
              testing::HasSubstr("its own --kv-dir"));
}

}  // namespace
}  // namespace sfi::test
