#include "coordinator/api/answers/channel_parser.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <map>

namespace sfi::test {
namespace {

const OutputFormat kWithTools{Reasoning::channels, ToolFormat::addressed, {"f", "f g"}};

// Each capital letter of `script` that is named here stands for a control token. The result is
// "REASONING|CONTENT|NAME(ARGUMENTS)...".
std::string read_channels(const OutputFormat& format, std::string_view script,
                          bool spells = false) {
  const std::map<char, std::string_view> tags{{'S', kHeaderOpening},
                                              {'C', kChannelTag},
                                              {'T', kTypeTag},
                                              {'M', kBodyOpening},
                                              {'E', kBodyClosing}};
  ChannelParser parser(format);
  Delta whole;
  for (const char& c : script) {
    Delta piece;
    if (!tags.contains(c)) {
      parser.push({&c, 1}, piece);
    } else if (spells) {
      parser.push(tags.at(c), piece);
    } else {
      parser.push_tag(tags.at(c), piece);
    }
    whole.append(piece);
  }
  parser.finish(whole);
  std::string described = whole.reasoning + "|" + whole.text + "|";
  for (const ToolCall& call : whole.calls)
    described += fmt::format("{}({})", call.name, call.arguments);
  return described;
}

TEST(ChannelParser, SortsMessagesByTheirHeaders) {
  for (const auto& [script, expected] : std::map<std::string, std::string>{
           {"CanalysisMhm ESassistantCfinalM yes", "hm | yes|"},
           {"CanalysisMaESassistantCanalysisMbCfinal TjsonM{}E", "a\n\nb|{}|"},
           {"CcommentaryMwaitESassistantCfinalMno", "|wait\n\nno|"},
           {"CanalysisMhmESassistantCcommentary to=functions.f TjsonM{}", "hm||f({})"},
           {" to=functions.f gCcommentary jsonM[1]", "||f g([1])"},
           {"Ccommentary to=functions.f jsonM1ESassistant to=fCanalysisM2", "||f(1)f(2)"},
           {"Ccommentary to=functions.fgM{", "||fg({)"},
           {"Canalysis to=browser.search codeM{}", "{}||"},
           {"Ccommentary to=fgM{}", "{}||"},
           {"CfinalMa <|end|> bM", "|a <|end|> b|"},
           {"CanalysisMcut", "cut||"},
           {"CanalysisMhmESassistantCfin", "hm||"},
           {" together", "| together|"}}) {
    EXPECT_EQ(read_channels(kWithTools, script), expected) << script;
  }
}

TEST(ChannelParser, MakesNoMoreCallsThanWereAllowed) {
  const std::string script = "Ccommentary to=functions.fM1ESassistant to=functions.fCcommentaryM2";
  EXPECT_EQ(read_channels({Reasoning::channels}, script), "1\n\n2||");
  OutputFormat single = kWithTools;
  single.single_call = true;
  EXPECT_EQ(read_channels(single, script), "||f(1)");
}

TEST(ChannelParser, ReadsTagsAsAGrammarDoes) {
  OutputFormat format = kWithTools;
  format.tool_schemas["f"] = "{}";
  for (const bool spells : {false, true}) {
    EXPECT_EQ(read_channels(format, "CanalysisM<|enESassistantCfinalM'E'", spells),
              "<|en|'<|end|>'|");
    EXPECT_EQ(read_channels(format, " to=functions.fCcommentaryM'E'", spells), "||f('<|end|>')");
  }
}

}  // namespace
}  // namespace sfi::test
