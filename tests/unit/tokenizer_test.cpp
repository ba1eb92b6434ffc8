// The Python tests hold the tokenizer to the `tokenizers` library; these cover its own options.
#include "tests/support/checks.h"
#include "tests/support/tiny_checkpoint.h"
#include "text/nfc.h"

namespace sfi::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Json with_merges(const Json& merges) {
  Json settings = byte_tokenizer();
  settings["model"]["vocab"].update({{"aa", 257}, {"ab", 258}, {"aaab", 259}, {"ĊĊ", 260}});
  settings["model"]["merges"] = merges;
  return settings;
}

Tokenizer make(const Json& settings) { return Tokenizer({settings, "tokenizer.json"}); }

const Tokenizer& merging() {
  static const Tokenizer tokenizer = make(with_merges({"a b", "a a", "aa ab", "Ċ Ċ"}));
  return tokenizer;
}

TEST(Tokenizer, MergesByRankThenFromTheLeftInEitherSpelling) {
  const Tokenizer pairs =
      make(with_merges(Json::parse(R"([["a", "b"], ["a", "a"], ["aa", "ab"]])")));
  for (const Tokenizer* tokenizer : {&merging(), &pairs}) {
    EXPECT_THAT(tokenizer->encode("aaab aaa aab"), ElementsAre(259, ' ', 257, 'a', ' ', 'a', 258));
  }
}

TEST(Tokenizer, LongRunsNeedNoRecursion) {
  EXPECT_EQ(merging().encode(std::string(50'000, '\n')), std::vector<Token>(25'000, 260));
  EXPECT_EQ(merging().encode(std::string(200'000, 'a')), std::vector<Token>(100'000, 257));
}

TEST(Tokenizer, AControlTokensSpellingCanStayText) {
  EXPECT_THAT(merging().encode("x<|end|>"), ElementsAre('x', kTinyEndToken));
  EXPECT_EQ(merging().encode("x<|end|>", {.match_special = false}).size(), 8);
}

TEST(Tokenizer, StopsSoonAfterTheLimit) {
  std::string text;
  for (int i = 0; i < 1000; ++i) text += " x";
  EXPECT_EQ(merging().encode(text, {.stop_after = 10}).size(), 12);
}

TEST(Tokenizer, RefusesBadTextAndEndlessWords) {
  EXPECT_THAT(refusal([] { merging().encode("caf\xE9"); }), HasSubstr("UTF-8"));
  EXPECT_THAT(refusal([] { merging().encode(std::string(8 * kMiB + 1, 'a')); }),
              HasSubstr("8.0 MiB"));
}

TEST(Tokenizer, RefusesByNameWhatItLacks) {
  const auto refusal_of = [](const char* patch) {
    Json settings = byte_tokenizer();
    settings.merge_patch(Json::parse(patch));
    return refusal([&] { make(settings); });
  };
  EXPECT_THAT(refusal_of(R"({"model": {"type": "Unigram"}})"), HasSubstr("Unigram"));
  EXPECT_THAT(refusal_of(R"({"model": {"byte_fallback": true}})"), HasSubstr("SentencePiece"));
  EXPECT_THAT(refusal_of(R"({"model": {"merges": ["x y"]}})"), HasSubstr("'xy'"));
  EXPECT_THAT(refusal_of(R"({"normalizer": {"type": "NFKC"}})"), HasSubstr("NFKC"));
  EXPECT_THAT(refusal_of(R"({"pre_tokenizer": {"type": "Metaspace"}})"), HasSubstr("Metaspace"));
  EXPECT_THAT(refusal_of(R"({"pre_tokenizer": {"type": "Digits"}})"), HasSubstr("no ByteLevel"));
}

TEST(Nfc, OrdersAndComposes) {
  EXPECT_EQ(to_nfc("e\u0301 a\u0302\u0323 \u1100\u1161\u11A8 \u212B"),
            "\u00E9 \u1EAD \uAC01 \u00C5");
  EXPECT_EQ(to_nfc("\uAC00\u11A7"), "\uAC00\u11A7");
}

}  // namespace
}  // namespace sfi::test
