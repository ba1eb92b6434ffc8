#include "measure/text/document.h"

#include <algorithm>

#include "common/utf8.h"
#include "coordinator/api/dialects/chat_prompt.h"
#include "measure/text/answer_checks.h"

namespace sfi {
namespace {

constexpr int64_t kLeastTextTokens = 256;
constexpr int64_t kBreakReach = 200;    // tokens in which to look for the start of a paragraph
constexpr int64_t kOpeningTokens = 16;  // of a passage, which the request gives
constexpr int64_t kQuotedTokens = 1024;

struct HiddenFact {
  double place;
  const char *colour, *keeper, *code;

  std::string opening() const { return fmt::format("The keeper of the {} lighthouse is", colour); }
  std::string sentence() const {
    return fmt::format("{} {}, and the secret code that opens its iron door is {}.", opening(),
                       keeper, code);
  }
};

constexpr std::array<HiddenFact, 3> kHiddenFacts{{{0.1, "red", "Marta Olsen", "482913"},
                                                  {0.5, "green", "Pedro Quintana", "750264"},
                                                  {0.9, "blue", "Hiro Tanaka", "319578"}}};
constexpr double kFunctionPlace = 0.3;
constexpr double kPassagePlace = 0.65;

constexpr std::array kNewNames{"weight", "load", "mass", "cargo", "tons"};
constexpr std::array kSummaryOpenings{"The document", "This text", "In this document,",
                                      "The text begins", "The main"};
constexpr std::array kStoryHeroes{"clockmaker", "gardener", "baker", "pilot", "painter"};

// The head and the body of the function, with `name` for its sum.
std::pair<std::string, std::string> cargo_function(const char* name) {
  return {fmt::format("```python\ndef tally_crates(crates, limit):\n    {} = 0\n", name),
          fmt::format(R"(    refused = []
    for crate in crates:
        if crate.is_damaged or crate.kilos <= 0:
            refused.append(crate.label)
            continue
        if {0} + crate.kilos > limit:
            print("no room for", crate.label, "after", {0})
            refused.append(crate.label)
            continue
        {0} += crate.kilos
        crate.deck = "lower" if {0} < limit / 2 else "upper"
    spare = limit - {0}
    return {0}, spare, sorted(refused)
```)",
                      name)};
}

// A place soon after `from`: between paragraphs, else between lines, else between characters.
int64_t break_near(const Tokenizer& tokenizer, std::span<const Token> tokens, int64_t from) {
  const auto quality = [&](int64_t at) {
    const std::string before = tokenizer.decode(tokens.subspan(at - 2, 2));
    const std::string_view after = tokenizer.bytes(tokens[at]);
    if (after.empty() || after[0] == '\n' || (after[0] & 0xC0) == 0x80) return 0;
    return 1 + int{before.ends_with('\n')} + int{before.ends_with("\n\n")};
  };
  const int64_t end = from + std::min(kBreakReach, std::ssize(tokens) / 20);
  int64_t best = from;
  for (int64_t at = from; at < end; ++at) {
    if (quality(at) > quality(best)) best = at;
  }
  return best;
}

int64_t share_of(double share, std::span<const Token> tokens) {
  return static_cast<int64_t>(share * static_cast<double>(tokens.size()));
}

// The rest of the text from a paragraph soon after `place`, and not from a heading if it can help
// it.
std::span<const Token> passage_near(const Tokenizer& tokenizer, std::span<const Token> tokens,
                                    double place) {
  int64_t at = break_near(tokenizer, tokens, share_of(place, tokens));
  while (at < share_of(place + 0.05, tokens) && at + 4 * kOpeningTokens < std::ssize(tokens) &&
         tokenizer.decode(tokens.subspan(at, 4 * kOpeningTokens)).find("\n\n") !=
             std::string::npos) {
    at = break_near(tokenizer, tokens, at + 1);
  }
  return tokens.subspan(at);
}

// What stands before a user's message and after it. Two messages show which part is the message.
std::pair<std::vector<Token>, std::vector<Token>> message_frame(const ServedModel& model) {
  const Tokenizer& tokenizer = model.tokenizer();
  if (!model.chat_template)
    return {tokenizer.encode(""), tokenizer.encode("\n\n", {.add_special_tokens = false})};
  const std::vector<Token> one = single_turn_prompt(model, "A");
  const std::vector<Token> other = single_turn_prompt(model, "B");
  const auto closing = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first;
  return {{one.begin(), std::ranges::mismatch(one, other).in1}, {closing.base(), one.end()}};
}

}  // namespace

BenchDocument::BenchDocument(const ServedModel& model, std::string_view text, int64_t context)
    : tokenizer_(model.tokenizer()) {
  std::tie(tokens_, closing_) = message_frame(model);
  const auto [head, body] = cargo_function("total");
  std::map<double, std::vector<Token>> inserted{{kFunctionPlace, encode(head + body + "\n\n")}};
  for (const HiddenFact& fact : kHiddenFacts)
    inserted[fact.place] = encode(fact.sentence() + "\n\n");
  int64_t own = std::ssize(tokens_);
  for (const auto& [place, tokens] : inserted) own += std::ssize(tokens);
  if (context < own + kLeastTextTokens)
    refuse("--context {} is too short for --file: give at least {}", context,
           own + kLeastTextTokens);

  std::vector<Token> given = tokenizer_.encode(
      text, {.add_special_tokens = false, .match_special = false, .stop_after = context});
  if (std::ssize(given) < kLeastTextTokens) {
    refuse("the text has {} tokens, and the benchmark needs {}: give a longer --file", given.size(),
           kLeastTextTokens);
  }
  given.resize(std::min(std::ssize(given), context - own));
  auto next = given.begin();
  for (const auto& [place, tokens] : inserted) {
    const auto end = given.begin() + break_near(tokenizer_, given, share_of(place, given));
    tokens_.insert(tokens_.end(), std::exchange(next, end), end);
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  }
  tokens_.insert(tokens_.end(), next, given.end());
}

std::vector<Token> BenchDocument::encode(std::string_view text) const {
  return tokenizer_.encode(text, {.add_special_tokens = false, .match_special = false});
}

std::vector<Token> BenchDocument::prompt(const std::string& question,
                                         const std::string& opening) const {
  std::vector<Token> all = tokens_;
  for (const std::vector<Token>& part : {encode("\n\n" + question), closing_, encode(opening)})
    all.insert(all.end(), part.begin(), part.end());
  return all;
}

TextRequest BenchDocument::quote(int64_t member) const {
  const double place = kPassagePlace + 0.025 * static_cast<double>(member % 8);
  const auto passage = passage_near(tokenizer_, tokens_, place);
  const std::string text =
      tokenizer_.decode(passage.first(std::min(kQuotedTokens, std::ssize(passage))));
  // Up to the end of a word, or else of a character, so that the answer goes on from a whole one.
  std::string opening = tokenizer_.decode(passage.first(kOpeningTokens));
  opening.resize(std::ranges::mismatch(opening, text).in1 - opening.begin());
  while (!is_utf8(opening)) opening.pop_back();
  if (const size_t space = opening.find_last_of(" \n");
      space != std::string::npos && space > opening.size() / 2)
    opening.resize(space);
  return {prompt(fmt::format("Copy out, word for word, a whole page of the document above, "
                             "starting from these words: {}",
                             opening),
                 opening),
          [rest = text.substr(opening.size())](std::string_view answer, bool /*was_cut*/) {
            return copies(answer, rest);
          }};
}

TextRequest BenchDocument::edit(int64_t member) const {
  const char* name = kNewNames.at(member % kNewNames.size());
  const auto [head, body] = cargo_function(name);
  return {
      prompt(fmt::format("The document above holds the Python function tally_crates. Write it "
                         "out again, with the variable total renamed to {} and no other change.",
                         name),
             head),
      [expected = body](std::string_view answer, bool was_cut) {
        return copies(answer, expected) &&
               (was_cut || answer.find("return") != std::string_view::npos);
      }};
}

TextRequest BenchDocument::fact(int64_t index) const {
  const HiddenFact& fact = kHiddenFacts.at(index % kHiddenFacts.size());
  return {prompt(fmt::format("According to the document above, who is the keeper of the {} "
                             "lighthouse, and what is the secret code that opens its iron door?",
                             fact.colour),
                 fact.opening()),
          [&fact](std::string_view answer, bool /*was_cut*/) {
            return answer.find(fact.keeper) != std::string_view::npos &&
                   answer.find(fact.code) != std::string_view::npos;
          }};
}

std::vector<TextRequest> BenchDocument::requests(TextTask task, int64_t member) const {
  if (task == TextTask::quote) return {quote(member)};
  if (task == TextTask::edit) return {edit(member)};
  if (task == TextTask::facts) return {fact(member), fact(member + 1), fact(member + 2)};
  const auto reads_well = [](std::string_view answer, bool /*was_cut*/) {
    return is_prose(answer);
  };
  if (task == TextTask::summary) {
    return {{prompt("Summarise the document above in two paragraphs.",
                    kSummaryOpenings.at(member % kSummaryOpenings.size())),
             reads_well}};
  }
  const char* hero = kStoryHeroes.at(member % kStoryHeroes.size());
  return {{prompt(fmt::format("Now forget the document, and write a new story about a {}.", hero),
                  fmt::format("Once upon a time, there was a {} who", hero)),
           reads_well}};
}

}  // namespace sfi
