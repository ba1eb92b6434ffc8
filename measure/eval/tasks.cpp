#include "measure/eval/tasks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "common/error.h"
#include "common/random.h"

namespace sfi {
namespace {

// Indexes of kTaskNames.
enum TaskIndex : uint8_t {
  kNeedle,
  kMultiKey,
  kTracking,
  kCopyPassage,
  kCopyCode,
  kCopyIdentifiers
};

using Words = std::array<const char*, kMaxQuestions>;

constexpr Words kThings{"combination of the safe",      "number of the train",
                        "weight of the cargo in grams", "price of the painting",
                        "population of the island",     "length of the cable in metres",
                        "winning lottery number",       "score of the final game"};
constexpr Words kPlaces{"orchard", "library", "volcano", "bakery",
                        "glacier", "museum",  "canyon",  "theatre"};
constexpr Words kOwners{"Alice", "Bruno", "Chen", "Dmitri", "Esther", "Farid", "Greta", "Hugo"};
constexpr Words kNouns{"total", "width", "count", "offset", "limit", "depth", "scale", "margin"};
constexpr Words kVerbs{"blend",   "measure",  "adjust", "balance",
                       "convert", "estimate", "reduce", "spread"};
constexpr int64_t kLeastKeys = 4;  // of the multi-key task
constexpr std::string_view kSpaces = " \t\r\n";

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream in{std::string(text)};
  std::vector<std::string> words;
  for (std::string word; in >> word;) words.push_back(word);
  return words;
}

std::string evenly_spaced(std::string_view text) {
  return fmt::format("{}", fmt::join(words_of(text), " "));
}

class QuestionMaker {
 public:
  QuestionMaker(std::string_view source, uint64_t seed)
      : words_(words_of(source)), key_(random_bits(seed, 1)) {
    // A model may end its quotation at a quote, or take an underscore for markup.
    std::erase_if(words_, [](const std::string& word) {
      return word.size() > 24 || word.find_first_of("\"_") != std::string::npos ||
             word.find("“") != std::string::npos || word.find("”") != std::string::npos;
    });
    if (words_.size() < 100)
      refuse(
          "the tasks need a text of words with spaces between them: give another --file, or set "
          "--questions 0");
  }

  // The first has a sentence like no other; the second is one of many alike.
  TaskQuestion needle(size_t task, const std::string& subject) {
    const std::string number = std::to_string(100'000 + below(900'000));
    return {task,
            {fmt::format("The {} is {}.", subject, number)},
            fmt::format("What is the {}?", subject),
            {number}};
  }

  TaskQuestion magic_number(size_t place) {
    return needle(kMultiKey, fmt::format("magic number of the {}", kPlaces.at(place)));
  }

  TaskQuestion chain() {
    const std::string value = std::to_string(10'000 + below(90'000));
    TaskQuestion made{
        kTracking,
        {},
        fmt::format("Which variables have the value {}, directly or through others? List them all.",
                    value)};
    for (int i = 0; i < 3; ++i) {
      const std::string from = i == 0 ? value : "VAR " + made.expected.back();
      made.facts.push_back(fmt::format(
          "VAR {} = {}", made.expected.emplace_back(code("ABCDEFGHJKLMNPQRSTUVWXYZ", 4)), from));
    }
    return made;
  }

  TaskQuestion passage(const char* owner) {
    std::vector<std::string> words;
    for (int run = 0; run < 6; ++run) {
      const auto first = words_.begin() + static_cast<int64_t>(below(words_.size() - 8));
      words.insert(words.end(), first, first + 8);
    }
    const std::string text = fmt::format("{}", fmt::join(words, " "));
    return {kCopyPassage,
            {fmt::format("{}'s letter says: \"{}\"", owner, text)},
            fmt::format("What does {}'s letter say? Repeat it word for word.", owner),
            {text}};
  }

  TaskQuestion function(const char* verb) {
    const std::string name = fmt::format("{}_{}", verb, noun());
    std::string text = fmt::format("def {}(items):\n", name);
    std::string last = "len(items)";
    for (int line = 0; line < 5; ++line) {
      const std::string variable = fmt::format("{}_{}", noun(), line);
      const std::string operation = code("+-*", 1);
      text += fmt::format("    {} = {} {} {}\n", variable, std::exchange(last, variable), operation,
                          2 + below(98));
    }
    text += "    return " + last;
    return {kCopyCode,
            {fmt::format("```python\n{}\n```", text)},
            fmt::format("Write out the function {} exactly as it appears above.", name),
            {text}};
  }

  TaskQuestion identifiers(const char* owner) {
    std::vector<std::string> codes(4);
    for (std::string& each : codes) each = code("0123456789abcdef", 10);
    return {kCopyIdentifiers,
            {fmt::format("{}'s serial numbers are {}.", owner, fmt::join(codes, ", "))},
            fmt::format("What are {}'s serial numbers? List them all.", owner),
            codes};
  }

 private:
  uint64_t below(uint64_t end) { return random_bits(key_, next_++) % end; }
  const char* noun() { return kNouns.at(below(kNouns.size())); }
  std::string code(std::string_view alphabet, size_t length) {
    std::string text(length, ' ');
    for (char& c : text) c = alphabet[below(alphabet.size())];
    return text;
  }

  std::vector<std::string> words_;
  uint64_t key_;
  uint64_t next_ = 0;
};

// At the end of a sentence if one comes soon, else at a space, else between two characters.
size_t break_after(std::string_view text, size_t at) {
  const std::string_view near = text.substr(at, 400);
  if (const size_t end = near.find(". "); end != std::string_view::npos) return at + end + 1;
  if (const size_t space = near.find_first_of(kSpaces); space != std::string_view::npos)
    return at + space;
  while (at > 0 && (static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80U) --at;
  return at;
}

}  // namespace

bool TaskQuestion::is_answered_by(std::string_view answer) const {
  const std::string text = evenly_spaced(answer);
  const auto holds = [&](const std::string& part) {
    return text.find(evenly_spaced(part)) != std::string::npos;
  };
  return std::ranges::all_of(expected, holds) && std::ranges::none_of(decoys, holds);
}

std::vector<TaskQuestion> make_questions(int64_t count, std::string_view source, uint64_t seed) {
  QuestionMaker make(source, seed);
  std::vector<TaskQuestion> questions;
  for (int64_t i = 0; i < count; ++i) {
    const size_t turn = (i + seed) % kMaxQuestions;
    questions.insert(questions.end(),
                     {make.needle(kNeedle, kThings.at(turn)), make.magic_number(turn), make.chain(),
                      make.passage(kOwners.at(turn)), make.function(kVerbs.at(turn)),
                      make.identifiers(kOwners.at(turn))});
  }
  for (int64_t i = count; i < kLeastKeys; ++i) {
    const TaskQuestion unasked = make.magic_number((i + seed) % kMaxQuestions);
    questions[kMultiKey].facts.push_back(unasked.facts[0]);
  }
  for (TaskQuestion& question : questions) {
    for (const TaskQuestion& other : questions) {
      if (&other != &question && other.task == question.task)
        question.decoys.push_back(other.expected[0]);
    }
  }
  return questions;
}

std::string hide_facts(std::string_view filler, const std::vector<TaskQuestion>& questions,
                       uint64_t seed) {
  std::multimap<size_t, const std::string*> by_place;
  for (const TaskQuestion& question : questions) {
    std::vector<size_t> places(question.facts.size());
    for (size_t i = 0; i < places.size(); ++i) {
      const double depth = random_unit(random_bits(seed, 2), by_place.size() + i) * 7 / 8;
      places[i] =
          break_after(filler, static_cast<size_t>(depth * static_cast<double>(filler.size())));
    }
    std::ranges::sort(places);
    for (size_t i = 0; i < places.size(); ++i) by_place.emplace(places[i], &question.facts[i]);
  }
  std::string document;
  size_t done = 0;
  for (const auto& [place, fact] : by_place) {
    document.append(filler.substr(done, place - done)).append("\n\n").append(*fact).append("\n\n");
    done = place;
  }
  return document.append(filler.substr(done));
}

}  // namespace sfi
