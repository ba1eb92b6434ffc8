#include "coordinator/api/answers/step_details.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace sfi {
namespace {

constexpr int64_t kMaxShares = 1 << 20;  // bounds the reply, which is built in memory

}  // namespace

StepDetails::StepDetails(const Request& request) : lists_tokens_(request.reply.trace) {
  const auto num_tokens = static_cast<int32_t>(request.prompts.front().size());
  bins_ = {std::min(request.reply.support_bins, num_tokens), num_tokens};
}

void StepDetails::add(const GeneratedToken& token) {
  if (token.slow && (lists_tokens_ || bins_.count > 0))
    slow_at_.push_back(index_at(token.position));
  if (lists_tokens_) token_ids_.push_back(token.sampled.chosen.token);
}

// A sequence that is recomputed after an eviction sends its histograms again; repeats are ignored.
void StepDetails::add(const Observation& shares) {
  const int64_t at = index_at(shares.position);
  if (histograms_.contains(at)) return;
  if ((std::ssize(histograms_) + 1) * bins_.count > kMaxShares) {
    is_truncated_ = true;
  } else {
    histograms_.emplace(at, shares.values);
  }
}

void StepDetails::describe(Json& steps) const {
  if (lists_tokens_) {
    steps["slow_at"] = slow_at_;
    steps["token_ids"] = token_ids_;
  }
  if (bins_.count == 0) return;
  Json& support = steps["support"] = {{"selections", Json::array()}, {"truncated", is_truncated_}};
  for (int32_t bin = 0; bin <= bins_.count; ++bin) support["edges"].push_back(bins_.edge(bin));
  for (const auto& [at, shares] : histograms_) {
    std::vector<double> rounded(shares.size());
    std::ranges::transform(shares, rounded.begin(),
                           [](double share) { return std::round(share * 1e4) / 1e4; });
    support["selections"].push_back({{"at", at}, {"shares", rounded}});
  }
}

}  // namespace sfi
