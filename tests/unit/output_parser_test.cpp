#include "coordinator/api/answers/output_parser.h"

#include <fmt/format.h>

#include "tests/support/checks.h"
#include "tests/support/random_values.h"

namespace sfi::test {
namespace {

const OutputFormat kQwen{Reasoning::may_open, ToolFormat::tagged, {"f", "g"}};
const OutputFormat kLlama{Reasoning::none, ToolFormat::bare, {"f", "g"}};

// As "REASONING|CONTENT|NAME(ARGUMENTS)...".
std::string parse_in_pieces(const OutputFormat& format, std::string_view text, size_t size) {
  OutputParser parser(format);
  Delta whole;
  for (size_t at = 0; at < text.size(); at += size) {
    Delta piece;
    parser.push(text.substr(at, size), piece);
    whole.append(piece);
  }
  parser.finish(whole);
  std::string described = whole.reasoning + "|" + whole.text + "|";
  for (int64_t index = 0; const ToolCall& call : whole.calls) {
    EXPECT_EQ(call.index, index++);
    described += fmt::format("{}({})", call.name, call.arguments);
  }
  return described;
}

std::string parse(const OutputFormat& format, std::string_view text) {
  std::string whole = parse_in_pieces(format, text, text.size());
  for (const size_t size : {1, 2, 7}) EXPECT_EQ(parse_in_pieces(format, text, size), whole) << text;
  return whole;
}

TEST(OutputParser, ReasoningStartsFromThePromptsState) {
  EXPECT_EQ(parse(kQwen, "<think>\nhm, a < b\n\nso\n</think>\n\nYes. "), "hm, a < b\n\nso|Yes. |");
  EXPECT_EQ(parse(kQwen, " Yes <think>x</think>"), "| Yes <think>x</think>|");
  EXPECT_EQ(parse(kQwen, "<thin"), "|<thin|");
  EXPECT_EQ(parse(kQwen, "<think>cut off </thi"), "cut off </thi||");
  EXPECT_EQ(parse({Reasoning::open}, "\nhm\n</think>Yes"), "hm|Yes|");
  EXPECT_EQ(parse({Reasoning::none}, "<think>hm</think>"), "|<think>hm</think>|");
}

TEST(OutputParser, NamedCalls) {
  const OutputFormat named{.tools = ToolFormat::named};
  EXPECT_EQ(parse(named, R"(So.<tool_call>f[ARGS]{"a": ["}<"]}<tool_call> g[ARGS] {})"),
            R"(|So.|f({"a": ["}<"]})g({}))");
  EXPECT_EQ(parse(named, "<tool_call>no\ncall"), "|<tool_call>no\ncall|");
  EXPECT_EQ(parse(named, "<tool_call>[ARGS]{}"), "|<tool_call>[ARGS]{}|");
  EXPECT_EQ(parse(named, "<tool_call>f[AR"), "|<tool_call>f[AR|");
}

TEST(OutputParser, XmlCalls) {
  const OutputFormat xml{
      .tools = ToolFormat::xml,
      .value_kinds = {{"f", {{"s", ValueKind::text}, {"o", ValueKind::text_or_null}}}}};
  const auto call = [](const std::string& values) {
    return "<tool_call>\n<function=f>\n" + values + "</function>\n</tool_call>";
  };
  EXPECT_EQ(parse(xml, "So.\n" + call("<parameter=s>\n 1\n\n</p> \"\\\n\n</parameter>\n") + "\n" +
                           call("")),
            R"(|So.|f({"s": " 1\n\n</p> \"\\\n"})f({}))");
  EXPECT_EQ(
      parse(
          xml,
          call("<parameter=s></parameter><parameter=o>7</parameter><parameter=o>null</parameter>")),
      R"(||f({"s": "", "o": "7", "o": null}))");
  EXPECT_EQ(
      parse(xml, call("<parameter=a>\n[1, {}]\n</parameter><parameter=b>\n[1,\n</parameter>")),
      R"(||f({"a": [1, {}], "b": "[1,"}))");
  EXPECT_EQ(parse(xml, "<tool_call><function=f><parameter=s>cut"), R"(||f({"s": "cut))");
  EXPECT_EQ(parse(xml, "<tool_call><fun> x"), "|<tool_call><fun> x|");
}

TEST(OutputParser, TaggedCalls) {
  EXPECT_EQ(parse(kQwen,
                  "Let me see.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": {\"b\": "
                  "[\"}\\\"<\"]}}}\n</tool_call>\n<tool_call>{\"name\":\"g\",\"arguments\":{}}</"
                  "tool_call>\n"),
            R"(|Let me see.|f({"a": {"b": ["}\"<"]}})g({}))");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"arguments": {"z": 1, "a": 2}, "name": "f"}</tool_call>)"),
            R"(||f({"z": 1, "a": 2}))");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": "{\"a\":1}"})"),
            R"(||f({"a":1}))");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f"}</tool_call> Done.)"), "|Done.|f({})");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>)"),
            R"(||f({"a": 1}))");
  EXPECT_EQ(
      parse(kQwen, R"(<tool_call>[{"name": "f", "arguments": {}}, {"name": "g"}]</tool_call>)"),
      "||f({})g({})");
  EXPECT_EQ(parse(kQwen, R"(<think><tool_call>{"name": "f"}</think>)"),
            R"(<tool_call>{"name": "f"}||)");
}

TEST(OutputParser, BareCallsMustNameATool) {
  EXPECT_EQ(
      parse(
          kLlama,
          R"( {"name": "f", "parameters": {"a": 1}}; {"type": "function", "name": "g", "parameters": {}})"),
      R"(||f({"a": 1})g({}))");
  for (const std::string text :
       {R"({"name": "Ann", "parameters": {"age": 3}})", R"(Say {"name": "f"})"}) {
    EXPECT_EQ(parse(kLlama, text), "|" + text + "|");
  }
}

TEST(OutputParser, WhatIsNoCallIsContentUnchanged) {
  for (const std::string text :
       {"a <tool_call> b", "<tool_call>{oops}</tool_call>", R"(<tool_call>{"name": "f)",
        "a\n<tool_", R"(<tool_call>{"name": 3, "arguments": {}})"}) {
    EXPECT_EQ(parse(kQwen, text), "|" + text + "|");
  }
}

TEST(OutputParser, ArgumentsComeBeforeTheCallEnds) {
  OutputParser parser(kQwen);
  Delta delta;
  parser.push(R"(<tool_call>{"name": "f", "arguments": {"text": "so f)", delta);
  EXPECT_EQ(delta.calls.at(0).arguments, R"({"text": "so f)");
}

TEST(OutputParser, OneCallEndsTheAnswerIfNoMoreAreAllowed) {
  OutputFormat format = kQwen;
  format.single_call = true;
  EXPECT_EQ(parse(format, R"(<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "g"})"),
            "||f({})");
}

TEST(OutputParser, RandomFragmentsLoseNoLetterOutsideACall) {
  const std::vector<std::string> fragments{"<think>", "</think>", "<tool_call>", "</tool_call>",
                                           "{",       "}",        "\"",          "\\",
                                           " ",       "\n",       "Q",           "<",
                                           "[",       ","};
  Random random(0);
  for (int round = 0; round < 3000; ++round) {
    std::string text;
    for (const int32_t index : random.integers(12, 0, static_cast<int32_t>(fragments.size()) - 1))
      text += fragments[index];
    for (const OutputFormat* format : {&kQwen, &kLlama}) {
      ASSERT_EQ(std::ranges::count(parse(*format, text), 'Q'), std::ranges::count(text, 'Q'))
          << text;
    }
  }
}

}  // namespace
}  // namespace sfi::test
