#include "coordinator/engine/context_copier.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sfi {
namespace {

constexpr int32_t kLeastMatch = 3;
constexpr int kMostCandidates = 256;  // bounds a search where three tokens are very common

constexpr int32_t kLongMatch = 8, kLongestMatch = 32;
constexpr int32_t kResumeReach = 8;  // the most tokens that an edit may add, or drop

// The kinds of match. The first two are resumed ones with no token right yet, and with one. The
// others go by their least length. Each has a chance before anything is known of the text.
constexpr int32_t kNumResumedKinds = 2;
constexpr std::array<int32_t, 6> kMatchLengths{kLeastMatch, 4, 6, kLongMatch, 16, kLongestMatch};
constexpr std::array<double, 8> kUsualChances{0.3, 0.7, 0.3, 0.45, 0.6, 0.85, 0.94, 0.97};
constexpr double kWeightOfUsual = 6, kWeightOfKind = 0.5;  // in tries

}  // namespace

void ContextCopier::Tally::add(bool is_right) {
  constexpr double kFadePerTry = 0.98;
  num_right = num_right * kFadePerTry + (is_right ? 1 : 0);
  num_tried = num_tried * kFadePerTry + 1;
}

int32_t ContextCopier::Match::worth(int32_t index) const {
  const int32_t matched = length + index;
  return is_resumed && matched >= kNumResumedKinds ? matched + 2 * kLongMatch : matched;
}

size_t ContextCopier::Match::kind(int32_t index) const {
  if (worth(index) < kNumResumedKinds) return worth(index);
  return kNumResumedKinds - 1 +
         (std::ranges::upper_bound(kMatchLengths, worth(index)) - kMatchLengths.begin());
}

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

// How many of the tokens before `end` are those at the text's end.
int32_t ContextCopier::match_length(int32_t end) const {
  int32_t length = 0;
  while (length < std::min(end, kLongestMatch) &&
         tokens_[end - 1 - length] == tokens_.end()[-1 - length])
    ++length;
  return length;
}

// Looks for the text's last token just past the break. If the text has only now broken off, and
// that fails, it guesses that one token was replaced by another.
void ContextCopier::resume() {
  const auto end = static_cast<int32_t>(tokens_.size());
  if (!break_ || end - break_->text > kResumeReach) return;
  for (int32_t next = break_->source + 1; next <= std::min(break_->source + kResumeReach, end - 1);
       ++next) {
    if (const int32_t length = match_length(next); length > (match_ ? match_->length : 0))
      match_ = {next, length, true};
  }
  if (!match_ && end == break_->text + 1) match_ = {break_->source + 1, 0, true};
}

// Of equally good matches it keeps the present one, and otherwise takes the latest.
void ContextCopier::find_match() {
  const auto end = static_cast<int32_t>(tokens_.size());
  if (end <= kLeastMatch) return;
  index_until(end);
  int32_t best = std::max(match_ ? match_->worth() : 0, kLeastMatch - 1);
  int32_t candidate = latest_[slot_of(end)];
  for (int i = 0; i < kMostCandidates && candidate > 0 && best < kLongestMatch; ++i) {
    if (const int32_t length = match_length(candidate); length > best) {
      match_ = {candidate, length};
      best = length;
    }
    candidate = earlier_[candidate];
  }
}

void ContextCopier::add_generated(Token token) {
  if (match_) {
    const Token copied = tokens_[match_->next];
    const bool is_right = copied == token, is_long = match_->worth() >= kLongMatch;
    (is_long && breakers_.contains(copied) ? breakers_[copied] : tallies_[match_->kind()])
        .add(is_right);
    if (is_right) {
      match_ = {match_->next + 1, match_->length + 1, match_->is_resumed};
    } else {
      if (is_long) {
        break_ = {match_->next, static_cast<int32_t>(tokens_.size())};
        breakers_.try_emplace(copied, Tally{0, 1});
      }
      match_.reset();
    }
  }
  tokens_.push_back(token);
  if (!match_) resume();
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

// A copy that reaches the text's end goes on from its own start, as a repeating text would.
Token ContextCopier::draft(int32_t index) const {
  const std::span<const Token> rest = std::span(tokens_).subspan(match_.value().next);
  return rest[index % rest.size()];
}

double ContextCopier::chance(int32_t index) const {
  if (!match_) return 0;
  const size_t kind = match_->kind(index);
  const double usual = tallies_[kind].chance(kUsualChances[kind], kWeightOfUsual);
  const auto breaker = breakers_.find(draft(index));
  return breaker == breakers_.end() ? usual
                                    : std::min(usual, breaker->second.chance(usual, kWeightOfKind));
}

std::vector<Token> ContextCopier::drafts(int32_t count) const {
  std::vector<Token> copied(count);
  for (int32_t i = 0; i < count; ++i) copied[i] = draft(i);
  return copied;
}

}  // namespace sfi
