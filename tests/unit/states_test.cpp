// Sequences with windowed or DeltaNet layers give the same answers, however their rows are divided
// and whatever was cached.
#include <fstream>

#include "measure/random_model.h"
#include "tests/support/answers.h"

namespace sfi::test {
namespace {

enum class Kind : uint8_t { delta, window, only_windows };

class States : public testing::TestWithParam<Kind> {
 protected:
  using Answers = std::vector<std::shared_ptr<Recorder>>;

  // Both kinds of state reach far back, so that a wrong one shows in the answer.
  Checkpoint make_model() {
    ModelConfig config = random_.config();
    HostWeights weights = random_.weights();
    if (GetParam() != Kind::delta) config.window = 300;
    if (GetParam() == Kind::only_windows) config.layers[1].mixer = Mixer::window;
    for (HostWeight& weight : weights.tensors) {
      if (weight.spec.role == Role::delta_log_rates)
        weight.values.bytes = std::as_bytes(std::span(log_rates_));
    }
    const Json tokenizer = byte_tokenizer();
    return {config, weights, Tokenizer({tokenizer, "the tests' tokenizer"})};
  }

  Answers answer(const ClusterSettings& settings, const std::vector<SequenceRequest>& requests) {
    Answers answers;
    with_engine(model_, settings,
                [&](Engine& engine) { answers = generate_all(engine, requests); });
    return answers;
  }

  // `dense`, alone and with nothing cached.
  void expect_right(const Recorder& actual, SequenceRequest request) {
    request.names = {};
    if (request.settings.options.mode == Mode::exact) request.settings.options.mode = Mode::dense;
    const std::shared_ptr<Recorder> expected = generate(model_, {}, request);
    expected->outcome.slow_steps = actual.outcome.slow_steps;
    expect_same_answer(actual, *expected);
  }

  // The first `num_shared` tokens are those of every such request.
  static SequenceRequest branch(Mode mode, int64_t num_shared, int64_t num_own, uint64_t seed) {
    SequenceRequest request = tiny_request(mode, num_own, 6, seed);
    const std::vector<Token> shared = Random(99).integers(num_shared, 0, 255);
    request.prompt.insert(request.prompt.begin(), shared.begin(), shared.end());
    return with_names(request);
  }

  int64_t cached_for(Engine& engine, const SequenceRequest& request) {
    const std::shared_ptr<Recorder> actual = generate_all(engine, {request})[0];
    expect_right(*actual, request);
    return actual->outcome.cached_tokens;
  }

  RandomModel random_{
      {2, 2, 64}, 2, false, 2, GetParam() == Kind::delta ? Mixer::delta : Mixer::window};
  const std::vector<Bf16> log_rates_{to_bf16(-7), to_bf16(-5), to_bf16(-3), to_bf16(-6)};
  const Checkpoint model_ = make_model();
};

TEST_P(States, ABatchOfAllModesIsRightInEveryLayout) {
  std::vector requests{tiny_request(Mode::dense, 530, 5), tiny_request(Mode::sfi, 250, 12, 1),
                       tiny_request(Mode::exact, 760, 30, 2), tiny_request(Mode::sfi, 1, 9, 3),
                       tiny_request(Mode::exact, 2, 20, 4)};
  for (SequenceRequest& request : requests)
    request.make_drafter = scripted_drafts({.count = 7, .acceptance = 0.7F});
  for (const auto& [num_ranks, group_size] : {std::pair{1, 1}, {3, 1}, {4, 2}, {4, 4}}) {
    SCOPED_TRACE(describe_layout(num_ranks, group_size));
    ClusterSettings settings{num_ranks, group_size, 80};
    settings.engine.scheduler.max_chunk_rows = 333;
    for (size_t i = 0; const auto& actual : answer(settings, requests)) {
      const bool drafts = requests[i].settings.options.mode == Mode::exact;
      EXPECT_EQ(actual->outcome.drafted > 0, drafts && GetParam() != Kind::only_windows);
      expect_right(*actual, requests[i++]);
    }
  }
}

TEST_P(States, FastStepsThatDropNothingGiveTheDenseAnswer) {
  SequenceRequest request = tiny_request(Mode::sfi, 505, 20);
  request.settings.options.budget = 600;
  const std::shared_ptr<Recorder> actual = generate(model_, {}, request);
  request.settings.options.mode = Mode::dense;
  expect_right(*actual, request);
}

TEST_P(States, ARequestGoesOnFromTheLastSavedState) {
  const int64_t interval = StateLayout(model_.config()).interval();
  with_engine(model_, {3}, [&](Engine& engine) {
    const SequenceRequest first = branch(Mode::dense, interval + 770, 3, 0);
    EXPECT_EQ(cached_for(engine, first), 0);
    EXPECT_EQ(cached_for(engine, first), interval + 768);
    EXPECT_EQ(cached_for(engine, branch(Mode::exact, interval + 2, 3, 1)), interval);
    // The first request to leave the cached prompt here saves a state for those after it.
    EXPECT_EQ(cached_for(engine, branch(Mode::sfi, interval + 260, 600, 2)), interval);
    EXPECT_EQ(cached_for(engine, branch(Mode::sfi, interval + 260, 3, 3)), interval + 256);
    EXPECT_EQ(cached_for(engine, branch(Mode::dense, 257, 3, 4)), 0);
    EXPECT_EQ(cached_for(engine, branch(Mode::dense, 257, 3, 5)), 256);
  });
}

TEST_P(States, RequestsThatArriveTogetherPrefillTheirPrefixOnce) {
  const std::vector requests{branch(Mode::dense, 520, 300, 0), branch(Mode::sfi, 520, 4, 1),
                             branch(Mode::exact, 260, 4, 2)};
  const Answers answers = answer({2}, requests);
  for (size_t i = 0; i < requests.size(); ++i) expect_right(*answers[i], requests[i]);
  EXPECT_EQ(answers[1]->outcome.cached_tokens, 512);
  EXPECT_EQ(answers[2]->outcome.cached_tokens, 256);
}

TEST_P(States, SavedStatesOutliveTheProcessAndDamageOnlyCostsTime) {
  const TempFolder folder;
  const ClusterSettings settings{.num_ranks = 2, .disk_pages = 30, .kv_dir = folder.path()};
  const SequenceRequest request = branch(Mode::dense, 515, 0, 0);
  const auto cached = [&] {
    int64_t count = 0;
    with_engine(model_, settings, [&](Engine& engine) { count = cached_for(engine, request); });
    return count;
  };
  EXPECT_EQ(cached(), 0);
  EXPECT_EQ(cached(), 512);
  const std::vector<Digest> pages{request.names.pages.back()};
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
    if (entry.path().extension() != ".sfi-kv") continue;
    const PageFile file = PageFile::from_header(std::make_unique<DirectFile>(entry.path())).value();
    std::fstream bytes(entry.path(), std::ios::in | std::ios::out | std::ios::binary);
    for (const PageRecord& record : file.read_records()) {
      if (record.name.name != pages[0] && is_named_for(record.name.name, pages))
        bytes.seekp(file.geometry().block_offset(record.slot, 0)) << "damage";
    }
  }
  EXPECT_EQ(cached(), 0);
  EXPECT_EQ(cached(), 512);
}

TEST_P(States, ErasingAJobsPagesTakesItsStates) {
  with_engine(model_, {}, [&](Engine& engine) {
    SequenceRequest request = branch(Mode::dense, 515, 0, 0);
    request.party.is_job = true;
    generate_all(engine, {request});
    Erasure erasure{.is_for_jobs = true, .job_pages = request.names.pages};
    std::ranges::sort(erasure.job_pages);
    EXPECT_EQ(engine.erase_idle_pages(erasure), 2 + StateLayout(model_.config()).saved_pages(512));
    EXPECT_EQ(engine.erase_idle_pages({}), 0);
  });
}

TEST_P(States, RandomRequestsInTightPoolsAreRight) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool spills = seed % 2 == 0;
    const int64_t live = StateLayout(model_.config()).live_pages(1000, true);
    ClusterSettings settings{.num_ranks = 1 + static_cast<int>(seed / 2),
                             .pool_pages = live + (spills ? 3 : 7) + random.between(0, 3),
                             .host_pages = spills ? 3 : 0,
                             .disk_pages = spills ? 8 : 0};
    settings.engine.scheduler.max_chunk_rows = random.between(100, 400);
    std::vector<SequenceRequest> requests(5);
    for (uint64_t own = 0; SequenceRequest & request : requests) {
      request = branch(std::array{Mode::dense, Mode::exact, Mode::sfi}[random.between(0, 2)],
                       256 * random.between(1, 3), random.between(3, 9), ++own);
    }
    for (size_t i = 0; const auto& actual : answer(settings, requests))
      expect_right(*actual, requests[i++]);
  }
}

INSTANTIATE_TEST_SUITE_P(Kinds, States,
                         testing::Values(Kind::delta, Kind::window, Kind::only_windows));

}  // namespace
}  // namespace sfi::test
