#include "worker/decoding/sampler.h"

#include <algorithm>
#include <cmath>

namespace sfi {
namespace {

// `offers` holds the members' samples in host memory.
Sampled combine(const SampleShareArgs& offers, int64_t row, const Sampling& sampling) {
  const ShareSample& best = offers.sample_of(offers.best_member(row), row);
  Sampled result{{best.token, 0}};
  if (!sampling.logprobs) return result;
  double highest = offers.sample_of(0, row).lse;
  std::vector<TokenLogprob> top;
  for (int64_t member = 0; member < offers.num_members(); ++member) {
    const ShareSample& sample = offers.sample_of(member, row);
    highest = std::max<double>(highest, sample.lse);
    top.insert(top.end(), sample.top, sample.top + sample.num_top);
  }
  double sum = 0;
  for (int64_t member = 0; member < offers.num_members(); ++member)
    sum += std::exp(offers.sample_of(member, row).lse - highest);
  const double lse = highest + std::log(sum);
  result.chosen.logprob = static_cast<float>(best.logit - lse);
  std::ranges::sort(top, std::greater(), [](const TokenLogprob& each) {
    return rank_candidate(each.logprob, each.token);
  });
  result.num_top = std::min(sampling.num_top_logprobs, static_cast<int32_t>(top.size()));
  for (int i = 0; i < result.num_top; ++i)
    result.top[i] = {top[i].token, static_cast<float>(top[i].logprob - lse)};
  return result;
}

}  // namespace

Sampler::Sampler(Device& device, Group& group, const ModelConfig& config, int64_t num_tokens)
    : device_(device),
      group_(group),
      vocabulary_{config.first_token, config.vocab_size},
      num_tokens_(num_tokens) {
  // Recorded steps hold these buffers' addresses, and are dropped only when memory is freed. A
  // first allocation frees nothing, so it must happen before any step is recorded.
  edits_.resize(num_tokens);
  masks_.resize(num_tokens);
}

void Sampler::prepare(const std::vector<SampleRow>& rows, const std::vector<LogitEdit>& edits,
                      const std::vector<uint32_t>& masks) {
  const int64_t count = std::ssize(rows);
  rows_.assign(rows);
  edits_.assign(edits);
  masks_.assign(masks);
  if (group_.size() == 1) {
    results_.resize(count);
    return;
  }
  host_rows_ = rows;
  const auto any_takes = [&](int pass) {
    return std::ranges::any_of(rows,
                               [&](const auto& row) { return Cutoff::takes_pass(row, pass); });
  };
  draws_ = std::ranges::any_of(rows, &SampleRow::draws);
  has_top_k_ = any_takes(0);
  has_top_p_ = any_takes(Cutoff::kFilterPasses);
  weights_.resize(count * vocabulary_.count);
  cutoffs_.resize(count);
  samples_.resize(group_.size() * count);
  bins_.resize(group_.size() * count * Cutoff::kBins);
}

void Sampler::run(const Rows& logits) {
  if (group_.size() > 1) {
    run_in_group(logits);
    return;
  }
  device_.sample({logits, vocabulary_.count, num_tokens_, rows_.span(), results_.span(),
                  edits_.span(), masks_.span()});
}

// Greedy rows take one exchange, rows that draw take two, and each of top_k and top_p adds four.
void Sampler::run_in_group(const Rows& logits) {
  const auto num_own = static_cast<int32_t>(
      std::clamp<int64_t>(num_tokens_ - vocabulary_.first, 0, vocabulary_.count));
  const auto run_stage = [&](SampleStage stage, int pass = 0) {
    device_.sample_share({stage, pass, group_.member(), logits,
                          static_cast<Token>(vocabulary_.first), num_own, rows_.span(),
                          edits_.span(), masks_.span(), weights_.span(), cutoffs_.span(),
                          samples_.span(), bins_.span()});
  };
  run_stage(SampleStage::survey);
  group_.all_gather(samples_.span());
  if (!draws_) return;
  run_stage(SampleStage::weigh);
  for (int pass = 0; pass < 2 * Cutoff::kFilterPasses; ++pass) {
    if (!(Cutoff::is_top_k(pass) ? has_top_k_ : has_top_p_)) continue;
    run_stage(SampleStage::count, pass);
    group_.all_gather(bins_.span());
    run_stage(SampleStage::narrow, pass);
  }
  run_stage(SampleStage::draw);
  group_.all_gather(samples_.span());
}

std::vector<Sampled> Sampler::read() {
  if (group_.size() == 1) return download(device_, results_.span());
  std::vector<ShareSample> samples = download(device_, samples_.span());
  const SampleShareArgs offers{.logits = {.count = std::ssize(host_rows_)},
                               .samples = {samples.data(), std::ssize(samples)}};
  std::vector<Sampled> results;
  results.reserve(host_rows_.size());
  for (const SampleRow& row : host_rows_)
    results.push_back(combine(offers, std::ssize(results), row.sampling));
  return results;
}

}  // namespace sfi
