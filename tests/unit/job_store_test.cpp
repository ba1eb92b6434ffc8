#include "coordinator/jobs/job_store.h"

#include "coordinator/api/dialects/dialect.h"
#include "coordinator/jobs/store_formats.h"
#include "tests/support/checks.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

using testing::HasSubstr;

class Store : public testing::Test {
 protected:
  JobStore open(const std::string& model = "m") const { return {state_, {model, "sampled"}, kMiB}; }

  static void add(JobStore& store, const std::string& id, int64_t num_tokens = 10) {
    store.add({.id = id, .url = "/v1/completions"},
              {R"({"body": {}, "prompt_lengths": []})", std::vector<Token>(num_tokens)}, {});
  }

  // The server dies with these jobs running, and starts again.
  void crash(const std::vector<std::string>& ids, int64_t prefilled) const {
    for (const std::string& id : ids) {
      const JobSummary job{.id = id, .status = JobStatus::running, .progress = {10, prefilled}};
      open().update({&job, 1});
    }
    open().recover();
  }

  const TempFolder folder_;
  const StateFolder state_{folder_.path() / "state"};
};

TEST_F(Store, FiveCrashesAloneWithoutGettingFurtherFailAJob) {
  JobStore store = open();
  for (const char* id : {"a", "b", "c"}) add(store, id);
  for (int i = 0; i < 10; ++i) crash({"b", "c"}, 3);
  EXPECT_EQ(store.unfinished(1).at(0).id, "b");
  for (int i = 0; i < 4; ++i) crash({"b"}, 3);
  for (int i = 0; i < 4; ++i) crash({"b"}, 4);
  open().recover();  // a drain leaves nothing running
  EXPECT_EQ(store.find("b").status, JobStatus::queued);
  crash({"b"}, 2);
  EXPECT_EQ(store.find("b").status, JobStatus::failed);
  EXPECT_THAT(store.find("b").error, HasSubstr("crashed 5 times"));
  const std::vector<UnfinishedJob> left = store.unfinished(9);
  ASSERT_EQ(left.size(), 2);
  EXPECT_TRUE(left[0].id == "c" && left[0].is_suspect && !left[1].is_suspect);
}

TEST_F(Store, AJobEndsOnceAndExpiresOnlyAfterThat) {
  JobStore store = open();
  for (const char* id : {"a", "b"}) add(store, id);
  store.finish({.id = "a", .status = JobStatus::completed, .ended_at = 100}, "1",
               {"run", "x\ny\n"});
  EXPECT_THROW(store.finish({.id = "a", .status = JobStatus::cancelled}, "", {}), InputError);
  crash({"a"}, 1);
  store.erase_ended_before(100);
  EXPECT_EQ(store.result("a"), "1");
  EXPECT_EQ(store.events("a").lines, "x\ny\n");
  store.erase_ended_before(INT64_MAX);
  EXPECT_THAT(refusal([&] { store.find("a"); }), HasSubstr("no job"));
  EXPECT_EQ(store.result("a"), "");
  EXPECT_EQ(store.request("b").tokens.size(), 10);
}

TEST_F(Store, ItsSizeIsLimitedAndErasingGivesRoomBack) {
  JobStore store = open();
  add(store, "a", 200'000);
  EXPECT_THAT(refusal([&] { add(store, "b", 200'000); }), HasSubstr("--max-job-store-size"));
  store.erase("a");
  EXPECT_NO_THROW(add(store, "b", 200'000));
}

TEST_F(Store, JobsOfAnotherModelWait) {
  JobStore store = open();
  add(store, "a");
  EXPECT_TRUE(open("other").unfinished(9).empty());
  EXPECT_EQ(open("other").count_of_other_models(), 1);
}

TEST_F(Store, ALaterFormatOrADamagedFileIsRefusedAndLeftAlone) {
  open();
  Database(state_.path() / "jobs.db").run("PRAGMA user_version = 99");
  EXPECT_THAT(refusal([&] { open(); }), HasSubstr("format 99"));
  const auto path = folder_.write("state/jobs.db", std::string(5000, 'x'));
  EXPECT_THAT(refusal([&] { open(); }), HasSubstr("move it away"));
  EXPECT_EQ(read_file(path, kMiB), std::string(5000, 'x'));
}

TEST_F(Store, SettingsOfFormat2KeepTheirMeaning) {
  const ServedModel model{"m", tiny_model(), {}, 100};
  const Json body = {{"prompt", "ab"}, {"logprobs", 3}, {"seed", UINT64_MAX}, {"top_p", 0.3}};
  Request request = read_request(completions_dialect(), {{body, ""}}, model);
  StoredRequest stored = StoredRequest::of(request);
  Json old = Json::parse(stored.settings);
  old["body"]["logprobs"] = 3;
  old["body"].erase("top_logprobs");
  for (const char* later : {"follow", "memory", "recency"}) old["body"]["sfi"].erase(later);
  Database database(state_.private_file("jobs.db"));
  database.run_script(kSchema);
  database.run_script(kUpgradeToFormat2);
  const auto insert = [&](const char* id, const std::string& settings) {
    database.run("INSERT INTO requests VALUES (?, ?, ?)",
                 {id, settings, std::as_bytes(std::span(stored.tokens))});
  };
  insert("recent", stored.settings);
  insert("old", old.dump());
  insert("damaged", "{");
  JobStore store = open();
  EXPECT_EQ(store.request("recent").settings, stored.settings);
  request.settings.options.drop_last_steps();
  EXPECT_EQ(StoredRequest::of(store.request("old").restore(model)).settings,
            StoredRequest::of(request).settings);
  EXPECT_THROW(store.request("damaged").restore(model), InputError);
}

TEST(StoredRequest, KeepsEverySettingWhateverTheLaterDefaults) {
  const Json body = Json::parse(
      R"({"prompt": ["ab", "c"], "temperature": 0.7, "n": 2, "echo": true, "logprobs": 0,
      "repetition_penalty": 0.01, "logit_bias": {"5": -3.3}, "stop": "é", "sfi": {"exclusivity_temperature": 0.01}})");
  const Request request = read_request(completions_dialect(), {{body, ""}},
                                       {"m", tiny_model(), {.mode = Mode::sfi, .budget = 7}, 100});
  const StoredRequest stored = StoredRequest::of(request);
  const Request restored = stored.restore({"renamed", tiny_model(), {.mode = Mode::dense}, 100});
  EXPECT_EQ(StoredRequest::of(restored).settings, stored.settings);
  EXPECT_EQ(restored.prompts, request.prompts);
  EXPECT_EQ(restored.biases, request.biases);
  EXPECT_EQ(restored.settings.sampling.seed, request.settings.sampling.seed);
  EXPECT_EQ(restored.settings.sampling.temperature, 0.7F);
  EXPECT_EQ(restored.settings.options.budget, 7);
  EXPECT_EQ(restored.settings.options.mode, Mode::sfi);
  EXPECT_TRUE(restored.reply.echo && restored.settings.sampling.logprobs && restored.n == 2);
}

}  // namespace
}  // namespace sfi::test
