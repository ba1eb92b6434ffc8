// Renders and tokenizes for tests/e2e/test_templates.py. Each line of the input is a JSON case, and
// gets one line of JSON in reply.
//
//   {"folder", "template", "messages", "tools", "add_generation_prompt", "variables", "mentions"}
//       gives {"text", "quoted", "mentions"}, or null if there is no template
//   {"tokenizer", "text", "quoted", "match_special"} gives {"ids", "added"}
//
// A refusal gives {"error", "field", "at_load"}.
#include <future>
#include <iostream>

#include "common/error.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace sfi {
namespace {

using jinja::Value;

std::optional<std::string> string_at(const Value& test, std::string_view key) {
  const Value value = test.member(key);
  if (!value.is<jinja::Text>()) return std::nullopt;
  return std::string(value.as_text().view());
}

Value refusal(const InputError& error, bool at_load) {
  return Value::dict({{"error", Value::text(error.what())},
                      {"field", Value::text(error.field())},
                      {"at_load", Value::boolean(at_load)}});
}

// On two threads at once if the case asks, which must agree.
QuotedText render_on_threads(const ChatTemplate& chat, const Value& test) {
  const Conversation conversation{test.member("messages"), test.member("tools"),
                                  test.member("add_generation_prompt").truthy(),
                                  test.member("variables").items()};
  if (!test.member("threads").truthy()) return chat.render(conversation);
  auto other = std::async(std::launch::async, [&] { return chat.render(conversation); });
  QuotedText result = chat.render(conversation);
  expect(other.get().text == result.text, "two threads render the same text");
  return result;
}

Value render(const ChatTemplate& chat, const Value& test) try {
  QuotedText result = render_on_threads(chat, test);
  std::vector<Value> quoted;
  quoted.reserve(result.quoted.size());
  for (const auto& [begin, end] : result.quoted) {
    quoted.push_back(Value::list({Value::integer(begin), Value::integer(end)}));
  }
  const bool mentions = chat.mentions(string_at(test, "mentions").value_or(""));
  return Value::dict({{"text", Value::text(std::move(result.text))},
                      {"quoted", Value::list(std::move(quoted))},
                      {"mentions", Value::boolean(mentions)}});
} catch (const InputError& error) {
  return refusal(error, false);
}

Value tokenize(const Tokenizer& tokenizer, const Value& test) {
  std::vector<ByteRange> quoted;
  const Value ranges = test.member("quoted");
  for (size_t i = 0; ranges.element(i).truthy(); ++i) {
    const Value range = ranges.element(i);
    quoted.push_back({static_cast<size_t>(range.element(0).as_integer()),
                      static_cast<size_t>(range.element(1).as_integer())});
  }
  const std::string text = string_at(test, "text").value_or("");
  const EncodeOptions options{.match_special = test.member("match_special").truthy(),
                              .quoted = quoted};
  std::vector<Value> ids;
  for (const Token id : tokenizer.encode(text, options)) ids.push_back(Value::integer(id));
  const std::optional<Token> added = tokenizer.find_added(text);
  return Value::dict({{"ids", Value::list(std::move(ids))},
                      {"added", added ? Value::integer(*added) : Value::none()}});
}

Value answer(std::string_view line) try {
  const Value test = Value::from_json(line);
  if (const auto path = string_at(test, "tokenizer")) {
    return tokenize(Tokenizer::from_file(*path), test);
  }
  const std::optional<ChatTemplate> chat =
      ChatTemplate::load(string_at(test, "folder").value_or(""), string_at(test, "template"));
  return chat ? render(*chat, test) : Value::none();
} catch (const InputError& error) {
  return refusal(error, true);
}

}  // namespace
}  // namespace sfi

int main() try {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << sfi::answer(line).to_json() << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
