#include "text/bpe.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "text/space_marks.h"

namespace sfi {
namespace {

uint64_t pair_key(Token left, Token right) {
  return (static_cast<uint64_t>(left) << 32) | static_cast<uint32_t>(right);
}

// Visible Latin-1 characters stand for themselves; the other 68 bytes follow U+0100 in order.
std::optional<unsigned char> spelled_byte(char32_t code) {
  if ((code >= 33 && code <= 126) || (code >= 161 && code <= 255 && code != 173)) return code;
  if (code >= 256 && code <= 288) return code - 256;
  if (code >= 289 && code <= 322) return code - 289 + 127;
  if (code == 323) return 173;
  return std::nullopt;
}

// A merge is written "a b" or ["a", "b"].
std::optional<std::pair<std::string, std::string>> merge_parts(const Json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return std::pair{merge[0].get<std::string>(), merge[1].get<std::string>()};
  }
  if (!merge.is_string()) return std::nullopt;
  const auto& text = merge.get_ref<const std::string&>();
  const size_t space = text.find(' ');
  if (space == std::string::npos) return std::nullopt;
  return std::pair{text.substr(0, space), text.substr(space + 1)};
}

void check_supported(const JsonField& model) {
  if (model.string_or("type", "BPE") != "BPE") {
    model.at("type").reject_as_not("BPE, the only supported model");
  }
  // Byte fallback leaves no character unknown.
  const char* unsupported = model.boolean_or("byte_fallback", false) ? "ignore_merges" : "fuse_unk";
  if (model.boolean_or(unsupported, false))
    model.at(unsupported).reject("is not supported with this value of 'byte_fallback'");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.string_or(key, "").empty()) model.at(key).reject("is not supported");
  }
  if (model.number_or("dropout", 0, 0, 1) != 0) model.at("dropout").reject("is not supported");
}

char32_t marked(char32_t code) { return code == ' ' ? kSpaceMarkCode : code; }

uint64_t junction_of(char32_t left, char32_t right) {
  return uint64_t{marked(left)} << 32 | marked(right);
}

// The byte of a token that is spelled like "<0x0A>".
std::optional<unsigned char> fallback_byte(std::string_view spelling) {
  unsigned char byte = 0;
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || spelling.back() != '>' ||
      std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5])
    return std::nullopt;
  return byte;
}

}  // namespace

// A byte-level tokenizer spells each byte as a visible character.
std::optional<std::string> Bpe::bytes_of(std::string_view text) const {
  if (has_fallback_) {
    const std::optional<unsigned char> byte = fallback_byte(text);
    return byte ? std::string(1, static_cast<char>(*byte)) : without_space_marks(text);
  }
  std::string bytes;
  while (!text.empty()) {
    const Utf8Char c = first_char(text);
    const std::optional<unsigned char> byte = spelled_byte(c.code);
    if (!byte) return std::nullopt;
    bytes += static_cast<char>(*byte);
    text.remove_prefix(c.size);
  }
  return bytes;
}

// A word being merged: a linked list of symbols, and a heap of the merges that may apply.
class Bpe::Word {
 public:
  void encode(const Bpe& bpe, std::string_view word, std::vector<Token>& tokens) {
    symbols_.clear();
    while (!word.empty()) {
      const Utf8Char c = bpe.has_fallback_ ? first_char(word) : Utf8Char{.size = 1};
      const auto whole = bpe.character_tokens_.find(marked(c.code));
      if (whole != bpe.character_tokens_.end()) {
        add(whole->second);
      } else {
        for (const unsigned char byte : word.substr(0, c.size)) {
          if (const auto token = bpe.byte_tokens_[byte]) add(*token);
        }
      }
      word.remove_prefix(c.size);
    }
    const auto end = static_cast<int32_t>(symbols_.size());
    for (int32_t i = 0; i < end; ++i) offer(bpe, i);
    while (!heap_.empty()) {
      std::ranges::pop_heap(heap_, std::greater());
      const uint64_t entry = heap_.back();
      heap_.pop_back();
      const auto index = static_cast<int32_t>(entry & UINT32_MAX);
      const Merge* merge = merge_at(bpe, index);
      if (merge == nullptr || merge->rank != entry >> 32) continue;  // a neighbour merged first
      Symbol& left = symbols_[index];
      Symbol& right = symbols_[left.next];
      left = {merge->result, left.previous, right.next};
      right.next = end;
      if (left.next != end) symbols_[left.next].previous = index;
      if (left.previous >= 0) offer(bpe, left.previous);
      offer(bpe, index);
    }
    for (int32_t i = 0; i < end; i = symbols_[i].next) tokens.push_back(symbols_[i].token);
  }

 private:
  struct Symbol {
    Token token;
    int32_t previous;
    int32_t next;  // the end, for the last symbol and for one that was merged away
  };

  void add(Token token) {
    const auto index = static_cast<int32_t>(symbols_.size());
    symbols_.push_back({token, index - 1, index + 1});
  }

  const Merge* merge_at(const Bpe& bpe, int32_t index) const {
    const Symbol& left = symbols_[index];
    if (left.next == std::ssize(symbols_)) return nullptr;
    const auto found = bpe.merges_.find(pair_key(left.token, symbols_[left.next].token));
    return found == bpe.merges_.end() ? nullptr : &found->second;
  }

  void offer(const Bpe& bpe, int32_t index) {
    if (const Merge* merge = merge_at(bpe, index)) {
      heap_.push_back((uint64_t{merge->rank} << 32) | static_cast<uint32_t>(index));
      std::ranges::push_heap(heap_, std::greater());
    }
  }

  std::vector<Symbol> symbols_;
  std::vector<uint64_t> heap_;  // rank, then index: the lowest goes first
};

Bpe::Bpe(const JsonField& model) : has_fallback_(model.boolean_or("byte_fallback", false)) {
  check_supported(model);
  const bool ignore_merges = model.boolean_or("ignore_merges", false);
  const JsonField vocabulary = model.at("vocab");
  boost::unordered_flat_map<std::string, Token> ids;
  for (const std::string& spelling : vocabulary.keys()) {
    const auto id = static_cast<Token>(vocabulary.at(spelling).integer(0, kMaxVocabularySize - 1));
    ids.emplace(spelling, id);
    const std::optional<std::string> bytes = bytes_of(spelling);
    if (id >= std::ssize(token_bytes_)) token_bytes_.resize(id + 1);
    token_bytes_[id] = bytes.value_or(spelling);
    if (has_fallback_) {
      add_character_token(spelling, id);
      continue;
    }
    if (bytes && bytes->size() == 1) byte_tokens_[static_cast<unsigned char>(bytes->front())] = id;
    if (bytes && ignore_merges) whole_words_.emplace(*bytes, id);
  }
  for (char32_t byte = 0; has_fallback_ && byte < byte_tokens_.size(); ++byte) {
    if (byte_tokens_[byte] || (byte < 0x80 && character_tokens_.contains(marked(byte)))) continue;
    model.at("byte_fallback")
        .reject(fmt::format("is set, and the vocabulary lacks SentencePiece's <0x{:02X}>",
                            uint32_t{byte}));
  }
  if (const auto unknown = ids.find(model.string_or("unk_token", "")); unknown != ids.end()) {
    for (std::optional<Token>& token : byte_tokens_) token = token.value_or(unknown->second);
  }
  read_merges(model.at("merges"), ids);
}

void Bpe::add_character_token(const std::string& spelling, Token id) {
  if (const std::optional<unsigned char> byte = fallback_byte(spelling)) {
    byte_tokens_[*byte] = id;
  } else if (count_chars(spelling) == 1) {
    character_tokens_[first_char(spelling).code] = id;
  }
}

void Bpe::add_junction(const JsonField& merges, const std::string& left, const std::string& right) {
  if (left.empty() || right.empty() || fallback_byte(left) || fallback_byte(right))
    merges.reject("joins a fallback byte or an empty token, which is not supported");
  junctions_.insert(junction_of(last_char(left).code, first_char(right).code));
}

size_t Bpe::word_size(std::string_view text) const {
  Utf8Char last = first_char(text);
  size_t size = last.size;
  while (size < text.size()) {
    const Utf8Char next = first_char(text.substr(size));
    if (!junctions_.contains(junction_of(last.code, next.code))) break;
    size += next.size;
    last = next;
  }
  return size;
}

void Bpe::read_merges(const JsonField& merges,
                      const boost::unordered_flat_map<std::string, Token>& ids) {
  if (!merges.is_array()) merges.reject_as_not("an array");
  uint32_t rank = 0;
  for (const Json& merge : merges.raw()) {
    const auto parts = merge_parts(merge);
    if (!parts) merges.reject("holds an entry that is not a pair of tokens");
    const auto id_of = [&](const std::string& spelling) {
      const auto found = ids.find(spelling);
      if (found == ids.end()) merges.reject("needs '" + excerpt(spelling) + "', which is no token");
      return found->second;
    };
    if (has_fallback_) add_junction(merges, parts->first, parts->second);
    merges_.insert_or_assign(pair_key(id_of(parts->first), id_of(parts->second)),
                             Merge{rank++, id_of(parts->first + parts->second)});
  }
}

void Bpe::encode(std::string_view word, std::vector<Token>& tokens) const {
  constexpr size_t kLongWordBytes = 4096;
  if (!whole_words_.empty()) {
    if (const auto found = whole_words_.find(std::string(word)); found != whole_words_.end()) {
      tokens.push_back(found->second);
      return;
    }
  }
  // Ordinary words reuse one thread's buffers; a long one must not leave them large.
  thread_local Word reused;
  Word own;
  (word.size() < kLongWordBytes ? reused : own).encode(*this, word, tokens);
}

}  // namespace sfi
