#include "coordinator/api/answers/channel_parser.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <map>

#include "coordinator/api/dialects/chat_prompt.h"
#include "tests/support/temp_folder.h"
#include "tests/support/tiny_checkpoint.h"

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

TEST(ChannelParser, KeepsTheTextOfAHeaderThatOpensNoBody) {
  const std::string many(2000, 'x');
  for (const auto& [script, expected] : std::map<std::string, std::string>{
           {"CanalysisMhmESassistantCfinal it is 4.", "hm|it is 4.|"},
           {"Cfinal{}", "|{}|"},
           {"Cfinal Tjson[1]", "|[1]|"},
           {"Cfinal json goes to=f", "|json goes to=f|"},
           {"CanalysisMhmESassistant yes", "hm|yes|"},
           {"Ccommentary to=functions.f g Tjson{}", "||f g({})"},
           {" to=functions.fCcommentary json {}", "||f({})"},
           {"Ccommentary to=functions.f{}", "||f({})"},
           {"Canalysis to=python code 1", "1||"},
           {"Cfinal " + many, "|" + many + "|"},
           {"Canalysis " + many + "ESassistantCfinalMno", many + "|no|"}}) {
    EXPECT_EQ(read_channels(kWithTools, script), expected) << script;
  }
}

TEST(ChannelParser, DropsAHeaderThatWasCutShort) {
  OutputFormat format = kWithTools;
  format.tool_names.emplace_back("g hi");
  for (const std::string_view header :
       {"Sassistant<|channel|>commentary to=functions.g hi <|constrain|>json<|message|",
        "Sassistant to=functions.fCanalysis json", "Cfinal<|message|"}) {
    for (size_t size = 0; size <= header.size(); ++size)
      EXPECT_EQ(read_channels(format, header.substr(0, size)), "||") << header.substr(0, size);
  }
}

TEST(ChannelParser, RecoversFromBrokenHeaders) {
  for (const auto& [script, expected] : std::map<std::string, std::string>{
           {"Canalysis I must refuseESassistantCfinalMno.", "I must refuse|no.|"},
           {"Canalysis hmSassistantCfinalMno.", "hm|no.|"},
           {"Ccommentary?ESassistantCanalysisMhm", "hm||"},
           {"CanalysisMhmEESassistantCfinalMno", "hm|no|"},
           {"CcommentaryCanalysisMhm", "hm||"},
           {"Ccommentary to=assistantCcommentary to=functions.fM{}", "||f({})"},
           {"Ccommentary to=assistant to=browserM{}", "{}||"}}) {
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

TEST(Channels, ASingleTurnPromptOpensTheFinalChannel) {
  const TempFolder folder;
  const auto prompt_with = [&](const std::string& source) {
    const ServedModel model{"m", tiny_model(), {},
                            100, {},           ChatTemplate::load(folder.path(), source)};
    return model.tokenizer().decode(single_turn_prompt(model, "A"));
  };
  EXPECT_EQ(prompt_with("{{ messages[0].content }}{# <|channel|> #}"),
            "A<|channel|>final<|message|>");
  EXPECT_EQ(prompt_with("{{ messages[0].content }}"), "A");
}

}  // namespace
}  // namespace sfi::test
