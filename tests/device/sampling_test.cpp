#include "common/random.h"
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

class Sample : public DeviceTest {
 protected:
  // One draw for each of `num_draws` positions. The last logit belongs to no token.
  static std::vector<Sampled> draw(const std::vector<double>& weights, const Sampling& sampling,
                                   int32_t num_draws) {
    std::vector<float> logits;
    std::vector<SampleRow> rows;
    for (int32_t position = 0; position < num_draws; ++position) {
      for (const double weight : weights)
        logits.push_back(static_cast<float>(std::log(weight) + 50));
      rows.push_back({sampling, position});
    }
    Bench bench(GetParam());
    const DeviceSpan<Sampled> results = bench.room<Sampled>(num_draws);
    const int64_t size = std::ssize(weights);
    bench->sample({{bench.put(logits), num_draws, size}, size, size - 1, bench.put(rows), results});
    return bench.get(results);
  }

  static std::vector<float> shares(const Sampling& sampling) {
    constexpr int kDraws = 2000;
    std::vector<float> found(5);
    for (const Sampled& result : draw({0.1, 0.4, 0.2, 0.3, 1000}, sampling, kDraws)) {
      found.at(result.chosen.token) += 1.0F / kDraws;
    }
    return found;
  }

  // A share that should be none must be exactly none; the others get four standard errors.
  static void expect_shares(const Sampling& sampling, const std::vector<float>& expected) {
    const std::vector<float> found = shares(sampling);
    EXPECT_TRUE(all_near(found, expected, 0.045));
    for (size_t i = 0; i < found.size(); ++i) EXPECT_EQ(found[i] == 0, expected[i] == 0) << i;
  }
};

TEST_P(Sample, GreedyTakesTheFirstOfEqualsAndNeverAnExtraRow) {
  EXPECT_EQ(draw({1, 5, 5, 2, 100}, {}, 1)[0].chosen.token, 1);
}

TEST_P(Sample, LogprobsAreOfTheWholeOutputBeforeTemperature) {
  const Sampled result = draw(
      {1, 4, 2, 3, 10}, {.temperature = 0.01F, .logprobs = true, .num_top_logprobs = 20}, 1)[0];
  EXPECT_NEAR(result.chosen.logprob, std::log(0.2), 1e-5);
  ASSERT_EQ(result.num_top, 4);
  for (const auto& [place, token] : {std::pair{0, 1}, {1, 3}, {2, 2}, {3, 0}}) {
    EXPECT_EQ(result.top[place].token, token);
    EXPECT_NEAR(result.top[place].logprob, std::log((4 - place) / 20.0), 1e-5);
  }
}

TEST_P(Sample, FollowsTheDistributionAtEachTemperature) {
  expect_shares({.temperature = 1}, {0.1F, 0.4F, 0.2F, 0.3F, 0});
  expect_shares({.temperature = 0.5}, {1 / 30.F, 16 / 30.F, 4 / 30.F, 9 / 30.F, 0});
  expect_shares({.temperature = 1e-30F}, {0, 1, 0, 0, 0});
}

TEST_P(Sample, FiltersApplyInOrder) {
  expect_shares({.temperature = 1, .top_k = 2}, {0, 4 / 7.F, 0, 3 / 7.F, 0});
  expect_shares({.temperature = 1, .top_p = 0.75}, {0, 4 / 9.F, 2 / 9.F, 3 / 9.F, 0});
  expect_shares({.temperature = 1, .top_p = 0}, {0, 1, 0, 0, 0});
  expect_shares({.temperature = 1, .min_p = 0.6F}, {0, 4 / 7.F, 0, 3 / 7.F, 0});
  // 0.75 of what top_k leaves is reached by two tokens.
  expect_shares({.temperature = 1, .top_p = 0.75, .top_k = 3}, {0, 4 / 7.F, 0, 3 / 7.F, 0});
}

TEST_P(Sample, NoiseIsAFunctionOfSeedPositionAndToken) {
  const std::vector<double> weights(301, 1);
  const std::vector<Sampled> results = draw(weights, {.temperature = 1, .seed = 42}, 20);
  for (int32_t position = 0; position < 20; ++position) {
    // Among equal weights, the token with the largest uniform draw has the largest Gumbel noise.
    const uint64_t stream = random_bits(42, position);
    Token expected = 0;
    for (Token token = 1; token < 300; ++token) {
      if (random_unit(stream, token) > random_unit(stream, expected)) expected = token;
    }
    EXPECT_EQ(results[position].chosen.token, expected);
  }
}

TEST_P(Sample, EditsAndGivenTokensChangeTheChoiceButNotTheLogprobs) {
  const std::vector<float> row{4, 3, -1, -3};
  const std::vector<LogitEdit> edits{{0, 2, 0}, {1, 1, -9}, {2, 4, 9}, {3, 0.5, 7}};
  const Sampling greedy{.logprobs = true, .num_top_logprobs = 1};
  const Sampling cold{.temperature = 1e-3F, .logprobs = true, .num_top_logprobs = 1};
  const std::vector<SampleRow> rows{{greedy, 0},         {greedy, 0, -1, 0, 1},
                                    {cold, 0, -1, 0, 2}, {greedy, 0, -1, 2, 1},
                                    {cold, 0, -1, 0, 4}, {cold, 0, 2, 0, 4}};
  const std::vector<Token> expected{0, 1, 0, 2, 3, 2};
  std::vector<float> logits;
  for (size_t i = 0; i < rows.size(); ++i) logits.insert(logits.end(), row.begin(), row.end());
  Bench bench(GetParam());
  const DeviceSpan<Sampled> results = bench.room<Sampled>(std::ssize(rows));
  bench->sample(
      {{bench.put(logits), std::ssize(rows), 4}, 4, 4, bench.put(rows), results, bench.put(edits)});
  const double lse = std::log(std::exp(4) + std::exp(3) + std::exp(-1) + std::exp(-3));
  const std::vector<Sampled> found = bench.get(results);
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(found[i].chosen.token, expected[i]) << i;
    EXPECT_NEAR(found[i].chosen.logprob, row[expected[i]] - lse, 1e-5) << i;
    EXPECT_EQ(found[i].top[0].token, 0) << i;
  }
}

TEST_P(Sample, AMaskActsAsBansOfAllOtherTokens) {
  constexpr int32_t kTokens = 2500, kWords = 79;
  std::vector<float> logits;
  std::vector<uint32_t> masks;
  std::vector<LogitEdit> bans;
  std::vector<SampleRow> masked, banned;
  for (const int one_in : {1, 2, 60, 1200}) {
    for (const Sampling& sampling : {Sampling{}, Sampling{.temperature = 2, .top_k = 5},
                                     Sampling{.temperature = 1, .top_p = 0.9F, .min_p = 0.01F}}) {
      const auto row = static_cast<int32_t>(masked.size());
      const auto first_ban = static_cast<int32_t>(bans.size());
      masks.resize(masks.size() + kWords);
      for (Token token = 0; token < kTokens; ++token) {
        logits.push_back(static_cast<float>(8 * random_unit(row, token)));
        if (token == kTokens - 1 ||
            random_bits(99 + row, token / (one_in == 2 ? 40 : 1)) % one_in == 0) {
          masks[row * kWords + token / 32] |= 1U << token % 32;
        } else {
          bans.push_back({token, 1, -std::numeric_limits<float>::infinity()});
        }
      }
      masked.push_back({.sampling = sampling, .position = row, .first_mask_word = row * kWords});
      banned.push_back(
          {sampling, row, -1, first_ban, static_cast<int32_t>(bans.size()) - first_ban});
    }
  }
  Bench bench(GetParam());
  const auto sample = [&](const std::vector<SampleRow>& rows) {
    const DeviceSpan<Sampled> results = bench.room<Sampled>(std::ssize(rows));
    bench->sample({{bench.put(logits), std::ssize(rows), kTokens},
                   kTokens,
                   kTokens,
                   bench.put(rows),
                   results,
                   bench.put(bans),
                   bench.put(masks)});
    return bench.get(results);
  };
  const std::vector<Sampled> found = sample(masked), expected = sample(banned);
  for (size_t i = 0; i < masked.size(); ++i) {
    EXPECT_EQ(found[i].chosen.token, expected[i].chosen.token) << i;
    EXPECT_TRUE(masked[i].allows(masks.data(), found[i].chosen.token)) << i;
  }
}

TEST_P(Sample, ALargeVocabularyGivesThePlainTwinsTokens) {
  constexpr int64_t kLogits = 5200, kTokens = 5100;
  Random random(2);
  std::vector<SampleRow> rows;
  for (const int32_t top_k : {0, 1, 3, 40}) {
    for (const float top_p : {1.0F, 0.9F, 0.3F}) {
      const auto index = static_cast<int32_t>(rows.size());
      rows.push_back({{0.5F * static_cast<float>(index % 4), top_p, index % 5 == 0 ? 0.01F : 0,
                       top_k, 7, true, 2},
                      index,
                      -1,
                      0,
                      index % 3});
    }
  }
  const std::vector<float> logits = random.floats(std::ssize(rows) * kLogits, 2);
  EXPECT_TRUE(matches_plain(
      [&](Bench& bench) {
        const DeviceSpan<Sampled> results = bench.room<Sampled>(std::ssize(rows));
        bench->sample({{bench.put(logits), std::ssize(rows), kLogits},
                       kLogits,
                       kTokens,
                       bench.put(rows),
                       results,
                       bench.put<LogitEdit>({{5099, 1, 5}, {1024, 2, 7}})});
        std::vector<float> values;
        for (const Sampled& result : bench.get(results)) {
          for (const TokenLogprob& entry : {result.chosen, result.top[1]})
            values.insert(values.end(), {static_cast<float>(entry.token), entry.logprob});
        }
        return values;
      },
      2e-5));
}

TEST_P(Sample, NanLogitsStillGiveAToken) {
  const Sampling sampling{
      .temperature = 1, .top_p = 0.5, .top_k = 2, .logprobs = true, .num_top_logprobs = 2};
  EXPECT_THAT(draw({NAN, NAN, NAN, NAN}, sampling, 1)[0].chosen.token, testing::AnyOf(0, 1, 2));
}

SFI_FOR_EVERY_DEVICE(Sample);

}  // namespace
}  // namespace sfi::test
