#include "text/bpe.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "common/utf8.h"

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
    model.at("type").reject_as_not("BPE: only byte-level BPE is supported");
  }
  for (const char* key : {"byte_fallback", "fuse_unk"}) {
    if (model.boolean_or(key, false)) {
      model.at(key).reject("marks a SentencePiece tokenizer: only byte-level BPE is supported");
    }
  }
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.string_or(key, "").empty()) model.at(key).reject("is not supported");
  }
  if (model.number_or("dropout", 0, 0, 1) != 0) model.at("dropout").reject("is not supported");
}

}  // namespace

std::optional<std::string> spelled_bytes(std::string_view text) {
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
    for (const unsigned char byte : word) {
      const auto index = static_cast<int32_t>(symbols_.size());
      if (const auto token = bpe.byte_tokens_[byte])
        symbols_.push_back({*token, index - 1, index + 1});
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

Bpe::Bpe(const JsonField& model) {
  check_supported(model);
  const bool ignore_merges = model.boolean_or("ignore_merges", false);
  const JsonField vocabulary = model.at("vocab");
  boost::unordered_flat_map<std::string, Token> ids;
  for (const std::string& spelling : vocabulary.keys()) {
    const auto id = static_cast<Token>(vocabulary.at(spelling).integer(0, kMaxVocabularySize - 1));
    ids.emplace(spelling, id);
    const std::optional<std::string> bytes = spelled_bytes(spelling);
    if (id >= std::ssize(token_bytes_)) token_bytes_.resize(id + 1);
    token_bytes_[id] = bytes.value_or(spelling);
    if (bytes && bytes->size() == 1) byte_tokens_[static_cast<unsigned char>(bytes->front())] = id;
    if (bytes && ignore_merges) whole_words_.emplace(*bytes, id);
  }
  if (const auto unknown = ids.find(model.string_or("unk_token", "")); unknown != ids.end()) {
    for (std::optional<Token>& token : byte_tokens_) token = token.value_or(unknown->second);
  }
  read_merges(model.at("merges"), ids);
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
