#pragma once

#include <map>
#include <span>
#include <vector>

#include "coordinator/api/request.h"

namespace sfi {

// Collects what the `trace` and `support_bins` options report about a request's first choice.
class StepDetails {
 public:
  explicit StepDetails(const Request& request);

  const SupportBins& bins() const { return bins_; }
  // Indexes of the generated tokens that slow steps have produced so far. Empty unless asked for.
  std::span<const int64_t> slow_at() const { return slow_at_; }

  void add(const GeneratedToken& token);
  void add(const Observation& shares);
  // Adds the fields that were asked for to a reply's `sfi` object.
  void describe(Json& steps) const;

 private:
  int64_t index_at(int32_t position) const { return position - bins_.num_tokens; }

  bool lists_tokens_;
  SupportBins bins_;
  bool is_truncated_ = false;
  std::vector<int64_t> slow_at_;
  std::vector<Token> token_ids_;
  std::map<int64_t, std::vector<float>> histograms_;  // by index of the slow step's token
};

}  // namespace sfi
