#include "text/added_tokens.h"

#include <algorithm>
#include <span>

#include "common/utf8.h"

namespace sfi {
namespace {

// Narrows a sorted list one byte at a time, as a walk down a trie would.
const AddedToken* longest_prefix(std::span<const AddedToken> tokens, std::string_view text,
                                 size_t max_control_bytes) {
  const AddedToken* longest = nullptr;
  for (size_t size = 1; !tokens.empty(); ++size) {
    for (; !tokens.empty() && tokens.front().content.size() == size; tokens = tokens.subspan(1)) {
      if (size <= max_control_bytes || !tokens.front().control) longest = &tokens.front();
    }
    if (size == text.size()) break;
    tokens = std::ranges::equal_range(
        tokens, static_cast<unsigned char>(text[size]), {},
        [&](const AddedToken& token) { return static_cast<unsigned char>(token.content[size]); });
  }
  return longest;
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  if (token.content.empty()) return;
  std::vector<AddedToken>& list = by_first_byte_[static_cast<unsigned char>(token.content[0])];
  const auto place = std::ranges::upper_bound(list, token.content, {}, &AddedToken::content);
  list.insert(place, std::move(token));
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text, size_t from,
                                                    std::span<const ByteRange> quoted) const {
  quoted = overlapping(quoted, {from, text.size()});
  for (size_t at = from; at < text.size(); ++at) {
    const std::vector<AddedToken>& candidates =
        by_first_byte_[static_cast<unsigned char>(text[at])];
    if (candidates.empty()) continue;
    while (!quoted.empty() && quoted.front().end <= at) quoted = quoted.subspan(1);
    const size_t next_quoted = quoted.empty() ? text.size() : std::max(quoted.front().begin, at);
    const AddedToken* token = longest_prefix(candidates, text.substr(at), next_quoted - at);
    if (token == nullptr) continue;
    Match match{token->id, at, at + token->content.size()};
    if (token->strips_left)
      match.begin -= suffix_bytes(text.substr(from, at - from), is_white_space);
    if (token->strips_right) match.end += prefix_bytes(text.substr(match.end), is_white_space);
    return match;
  }
  return std::nullopt;
}

}  // namespace sfi
