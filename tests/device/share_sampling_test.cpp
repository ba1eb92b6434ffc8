// Sampling over a vocabulary that is cut into shares, held to sampling over whole rows.
#include "tests/device/device_test.h"

namespace sfi::test {
namespace {

struct SamplingCase {
  static constexpr int32_t kLogits = 1500, kTokens = 1390;

  std::vector<std::vector<float>> logits;
  std::vector<SampleRow> rows;
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;

  explicit SamplingCase(uint64_t seed) {
    Random random(seed);
    for (int32_t position = 0; position < 24; ++position) {
      std::vector<float>& own = logits.emplace_back(random.floats(kLogits));
      const bool has_ties = random.chance(0.3);
      for (float& logit : own) logit = has_ties ? std::round(2 * logit) : 3 * logit;
      SampleRow& row = rows.emplace_back(SampleRow{{.seed = seed}, position});
      if (random.chance(0.8)) row.sampling.temperature = random.chance(0.5) ? 0.7F : 3;
      if (random.chance(0.5)) row.sampling.top_k = random.between(1, random.chance(0.7) ? 9 : 2000);
      if (random.chance(0.5)) row.sampling.top_p = static_cast<float>(random.between(0, 99)) / 100;
      if (random.chance(0.2)) row.sampling.min_p = 0.2F;
      if (random.chance(0.1)) row.given = random.between(0, kTokens - 1);
      if (random.chance(0.3)) {
        row.first_edit = static_cast<int32_t>(edits.size());
        for (Token token = random.between(0, 99); token < kTokens; token += 100, ++row.num_edits)
          edits.push_back({token, 1.5F, static_cast<float>(random.between(-9, 9))});
      }
      if (!random.chance(0.3)) continue;
      // Often some members have no token that the mask allows.
      row.first_mask_word = static_cast<int32_t>(masks.size());
      masks.resize(masks.size() + ceil_div(kTokens, 32));
      for (int count = random.between(1, 4); count > 0; --count)
        masks[row.first_mask_word + random.between(0, kTokens / 32 - 1)] = random.between(1, 65535);
    }
  }

  Rows put(Bench& bench, int32_t first, int32_t end) const {
    std::vector<float> part;
    for (const std::vector<float>& row : logits)
      part.insert(part.end(), row.begin() + first, row.begin() + end);
    return {bench.put(part), std::ssize(rows), end - first};
  }

  std::vector<Token> sample_whole(Bench& bench) const {
    const DeviceSpan<Sampled> results = bench.room<Sampled>(std::ssize(rows));
    bench->sample({put(bench, 0, kLogits), kLogits, kTokens, bench.put(rows), results,
                   bench.put(edits), bench.put(masks)});
    std::vector<Token> tokens;
    for (const Sampled& result : bench.get(results)) tokens.push_back(result.chosen.token);
    return tokens;
  }

  // Each member writes its own blocks of the same buffers, which stands in for an exchange only
  // once all have read them.
  std::vector<Token> sample_shares(Bench& bench, const std::vector<int32_t>& edges) const {
    const int64_t count = std::ssize(rows), num_members = std::ssize(edges) - 1;
    const auto bins = bench.room<Cutoff::Mass>(num_members * count * Cutoff::kBins);
    std::vector<ShareSample> samples(num_members * count);
    std::vector<SampleShareArgs> members;
    for (int32_t member = 0; member < num_members; ++member) {
      const int32_t first = edges[member], end = edges[member + 1];
      members.push_back({{},
                         0,
                         member,
                         put(bench, first, end),
                         first,
                         std::clamp(kTokens - first, 0, end - first),
                         bench.put(rows),
                         bench.put(edits),
                         bench.put(masks),
                         bench.room<float>(count * (end - first)),
                         bench.room<Cutoff>(count),
                         bench.put(samples),
                         bins});
    }
    const auto run = [&](SampleStage stage, int pass = 0) {
      for (SampleShareArgs& args : members) {
        args.stage = stage;
        args.pass = pass;
        bench->sample_share(args);
      }
    };
    const auto exchange_samples = [&] {
      for (const SampleShareArgs& args : members) {
        std::ranges::copy(bench.get(args.samples.subspan(args.member * count, count)),
                          &samples[args.member * count]);
      }
      for (const SampleShareArgs& args : members) upload(*bench, samples, args.samples);
    };
    run(SampleStage::survey);
    exchange_samples();
    run(SampleStage::weigh);
    for (int pass = 0; pass < 2 * Cutoff::kFilterPasses; ++pass) {
      run(SampleStage::count, pass);
      run(SampleStage::narrow, pass);
    }
    run(SampleStage::draw);
    exchange_samples();
    const SampleShareArgs offers{.logits = {.count = count},
                                 .samples = {samples.data(), std::ssize(samples)}};
    std::vector<Token> tokens(count);
    for (int64_t row = 0; row < count; ++row)
      tokens[row] = offers.sample_of(offers.best_member(row), row).token;
    return tokens;
  }
};

class ShareSampling : public DeviceTest {};

TEST_P(ShareSampling, GivesTheTokensOfWholeRows) {
  Bench bench(GetParam());
  Bench plain(plain_device_kind());
  for (uint64_t seed = 0; seed < (GetParam().cuda ? 2 : 20); ++seed) {
    const SamplingCase trial(seed);
    // In the second, the last member has only logits that belong to no token.
    const std::vector<int32_t> edges =
        seed % 2 == 0 ? std::vector{0, 736, 1500} : std::vector{0, 32, 640, 1408, 1500};
    EXPECT_EQ(trial.sample_shares(bench, edges), trial.sample_whole(plain)) << seed;
  }
}

TEST_P(ShareSampling, LogitsThatAreNotFiniteStillGiveAToken) {
  SamplingCase trial(0);
  trial.logits.resize(3);
  trial.rows.assign(3, {{.temperature = 1, .top_p = 0.5F, .top_k = 5}, 0});
  std::ranges::fill(trial.logits[0], NAN);
  std::ranges::fill(trial.logits[1], -INFINITY);
  trial.logits[2][900] = INFINITY;
  Bench bench(GetParam());
  EXPECT_THAT(trial.sample_shares(bench, {0, 736, 1408, 1500}), testing::ElementsAre(0, 0, 900));
}

SFI_FOR_EVERY_DEVICE(ShareSampling);

}  // namespace
}  // namespace sfi::test
