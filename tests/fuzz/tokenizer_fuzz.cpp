// The input is a text, and then a tokenizer.json. Without the latter, the text goes through a
// tokenizer that loses nothing, and must come back.
#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "tests/fuzz/target.h"
#include "text/nfc.h"
#include "text/tokenizer.h"

namespace sfi {
namespace {

constexpr Token kFirstControl = 260;

Tokenizer lossless_tokenizer() {
  Json settings = Json::parse(R"({
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "model": {"type": "BPE", "vocab": {"aa": 256, "ab": 257, "aaab": 258},
              "merges": ["a a", "a b", "aa ab"]},
    "added_tokens": [{"id": 259, "content": "<think>"}, {"id": 260, "content": "<|end|>"},
                     {"id": 261, "content": "<｜User｜>"}]})");
  char32_t next_stand_in = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool is_visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    std::string spelling;
    append_char(spelling, is_visible ? byte : next_stand_in++);
    settings["model"]["vocab"][spelling] = static_cast<int>(byte);
  }
  return Tokenizer({settings, "the lossless tokenizer"});
}

// A few bytes after each "~", even if they end inside a character.
std::vector<ByteRange> some_ranges(std::string_view text) {
  std::vector<ByteRange> ranges;
  for (size_t at = text.find('~'); at < text.size() - 1; at = text.find('~', ranges.back().end)) {
    const size_t begin = std::min(at + 1 + at % 3, text.size() - 1);
    ranges.push_back({begin, std::min(begin + 1 + at % 7, text.size())});
  }
  return ranges;
}

void check_round_trip(std::string_view text) {
  static const Tokenizer tokenizer = [] {
    try {
      return lossless_tokenizer();
    } catch (const InputError& error) {
      throw Bug(error.what());  // or every input would pass as refused
    }
  }();
  const std::vector<ByteRange> quoted = some_ranges(text);
  const std::vector<Token> plain = tokenizer.encode(text, {.match_special = false});
  expect(std::ranges::all_of(plain, [](Token id) { return id < kFirstControl; }),
         "plain text has no control tokens");
  for (const auto& ids :
       {plain, tokenizer.encode(text), tokenizer.encode(text, {.quoted = quoted})}) {
    expect(tokenizer.decode(ids) == to_nfc(text), "decoding gives the normalised text back");
  }
}

}  // namespace

void fuzz(std::string_view input) {
  const std::string text = repair_utf8(take_part(input));
  if (input.empty()) return check_round_trip(text);
  const Json settings = parse_json(input, "tokenizer.json");
  const Tokenizer tokenizer({settings, "tokenizer.json"});
  const std::vector<ByteRange> quoted = some_ranges(text);
  const std::vector<Token> ids = tokenizer.encode(text, {.quoted = quoted});
  expect(std::ranges::all_of(ids, [&](Token id) { return id >= 0 && id < tokenizer.size(); }),
         "ids lie within the vocabulary");
  expect(is_utf8(tokenizer.decode(ids)), "decoding gives valid UTF-8");
}

}  // namespace sfi
