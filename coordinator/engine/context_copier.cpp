#include "coordinator/engine/context_copier.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sfi {
namespace {

constexpr int32_t kLeastMatch = 3;
constexpr int kMostCandidates = 256;  // bounds a search where three tokens are very common

// The least length of each class of matches, and its chance before anything is known of the text.
constexpr std::array<int32_t, 6> kMatchLengths{kLeastMatch, 4, 6, 8, 16, 32};
constexpr std::array<double, 6> kUsualChances{0.3, 0.45, 0.6, 0.8, 0.92, 0.96};
constexpr double kWeightOfUsual = 6;  // in tokens
constexpr double kFadePerTry = 0.98;

size_t class_of(int32_t match_length) {
  return std::ranges::upper_bound(kMatchLengths, match_length) - kMatchLengths.begin() - 1;
}

}  // namespace

size_t ContextCopier::slot_of(int32_t end) const {
  uint64_t hash = 0;
  for (int32_t at = end - kLeastMatch; at < end; ++at)
    hash = (hash + static_cast<uint32_t>(tokens_[at])) * 0x9E3779B97F4A7C15;
  return (hash >> 32) & (latest_.size() - 1);
}

// The table doubles as the text grows, so the total time stays linear.
void ContextCopier::index_until(int32_t end) {
  if (std::ssize(latest_) < end) {
    latest_.assign(std::bit_ceil(static_cast<uint32_t>(end)), 0);
    earlier_.assign(kLeastMatch, 0);
  }
  for (auto at = static_cast<int32_t>(earlier_.size()); at < end; ++at)
    earlier_.push_back(std::exchange(latest_[slot_of(at)], at));
}

// Of equally long matches it keeps the present one, and otherwise takes the latest.
void ContextCopier::find_match() {
  const auto end = static_cast<int32_t>(tokens_.size());
  if (end <= kLeastMatch) return;
  index_until(end);
  int32_t candidate = latest_[slot_of(end)];
  for (int i = 0; i < kMostCandidates && candidate > 0 && match_length_ < kMatchLengths.back();
       ++i) {
    int32_t length = 0;
    while (length < std::min(candidate, kMatchLengths.back()) &&
           tokens_[candidate - 1 - length] == tokens_[end - 1 - length])
      ++length;
    if (length > std::max(match_length_, kLeastMatch - 1)) {
      match_end_ = candidate;
      match_length_ = length;
    }
    candidate = earlier_[candidate];
  }
}

void ContextCopier::add_generated(Token token) {
  if (match_length_ > 0) {
    const bool is_right = tokens_[match_end_++] == token;
    Tally& tally = tallies_[class_of(match_length_)];
    tally = {tally.num_right * kFadePerTry + (is_right ? 1 : 0), tally.num_tried * kFadePerTry + 1};
    match_length_ = is_right ? match_length_ + 1 : 0;
  }
  tokens_.push_back(token);
  find_match();
}

void ContextCopier::catch_up(const SequenceText& text) {
  // After an eviction the sequence replays its answer from the start.
  if (tokens_.size() > text.prompt.size() + text.answer.size()) *this = {};
  if (tokens_.empty()) {
    tokens_.assign(text.prompt.begin(), text.prompt.end());
    find_match();
  }
  for (const Token token : text.answer.subspan(tokens_.size() - text.prompt.size()))
    add_generated(token);
}

double ContextCopier::chance(int32_t index) const {
  if (match_length_ == 0) return 0;
  const size_t kind = class_of(match_length_ + index);
  return (tallies_[kind].num_right + kWeightOfUsual * kUsualChances[kind]) /
         (tallies_[kind].num_tried + kWeightOfUsual);
}

// A copy that reaches the text's end goes on from its own start, as a repeating text would.
std::vector<Token> ContextCopier::drafts(int32_t count) const {
  const std::span<const Token> rest = std::span(tokens_).subspan(match_end_);
  std::vector<Token> copied(count);
  for (size_t i = 0; i < copied.size(); ++i) copied[i] = rest[i % rest.size()];
  return copied;
}

}  // namespace sfi
