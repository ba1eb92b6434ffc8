#include "measure/text/answer_checks.h"

#include <algorithm>
#include <set>
#include <string>

namespace sfi {
namespace {

constexpr size_t kLeastAnswerBytes = 32;
constexpr size_t kPhraseBytes = 24;

std::string without_spaces(std::string_view text) {
  std::string kept(text);
  std::erase_if(kept, [](char c) { return c == ' ' || c == '\t' || c == '\n'; });
  return kept;
}

}  // namespace

bool copies(std::string_view answer, std::string_view expected) {
  const std::string own = without_spaces(answer), wanted = without_spaces(expected);
  const size_t num_same = std::ranges::mismatch(own, wanted).in1 - own.begin();
  return num_same >= kLeastAnswerBytes && 10 * num_same >= 9 * std::min(own.size(), wanted.size());
}

// In a loop, over a third of the phrases have been seen before.
bool is_prose(std::string_view answer) {
  const std::string text = without_spaces(answer);
  if (text.size() < kLeastAnswerBytes) return false;
  const size_t num_phrases = text.size() - kPhraseBytes + 1;
  std::set<std::string_view> distinct;
  for (size_t at = 0; at < num_phrases; ++at)
    distinct.insert(std::string_view(text).substr(at, kPhraseBytes));
  return 3 * distinct.size() >= 2 * num_phrases;
}

}  // namespace sfi
