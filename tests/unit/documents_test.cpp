#include "cli/documents.h"

#include <sstream>

#include "cli/folder_files.h"
#include "common/files.h"
#include "common/text_file.h"
#include "tests/support/checks.h"
#include "tests/support/random_values.h"
#include "tests/support/temp_folder.h"

namespace sfi::test {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

TEST(TextFile, EveryWayOfSavingGivesTheSameText) {
  for (const std::string& saved : {
           "Café “ok”\nend\n"s,
           "\xEF\xBB\xBF"s + "Café “ok”\r\nend\r\n",
           "Café “ok”\rend\r"s,
           "\xFF\xFE"s + "C\0a\0f\0\xE9\0 \0\x1C\x20o\0k\0\x1D\x20\r\0\n\0e\0n\0d\0\n\0"s,
           "\xFE\xFF\0C\0a\0f\0\xE9\0 \x20\x1C\0o\0k\x20\x1D\0\n\0e\0n\0d\0\n"s,
       }) {
    EXPECT_EQ(decode_text(saved, "a.txt").text, "Café “ok”\nend\n");
  }
}

TEST(TextFile, AnEncodingIsNamedOrMarkedAndNeverGuessed) {
  const auto decode = [](const std::string& bytes, const char* name) {
    return decode_text(bytes, "a.txt", Encoding::from_flag(name)).text;
  };
  EXPECT_EQ(decode("zosta\xB3"s + "a", "windows-1250"), "została");
  EXPECT_EQ(decode("o\0k\0"s, "utf-16le"), "ok");
  EXPECT_EQ(decode("\xEF\xBB\xBFJosé", "windows-1250"), "José");
  EXPECT_EQ(decode("Vi\xEA", "windows-1258"), "Viê");  // whose decoder waits for a further accent
  for (const char* name : {"none", "", "utf-8//IGNORE"})
    EXPECT_THAT(refusal([&] { decode("x", name); }), HasSubstr("iconv --list"));
}

TEST(TextFile, WhatCannotBeReadSafelyIsRefusedWithAHint) {
  const auto refusal_of = [](const std::string& bytes) {
    return refusal([&] { decode_text(bytes, "a.txt", Encoding::from_flag({})); });
  };
  EXPECT_THAT(refusal_of("%PDF-1.7\n"), HasSubstr("is a PDF"));
  EXPECT_THAT(refusal_of("\x7F"s + "ELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"s), HasSubstr("binary"));
  EXPECT_THAT(refusal_of("\xFF\xFE"s + "a\0b"s), HasSubstr("UTF-16LE"));
  for (const std::string& bytes :
       {"zosta\xB3"s + "a", "José\xE9"s, "line\0m\0o\0r\0e\0"s.insert(0, "a"),
        "12345\xF5\x80\x80\x80"s}) {
    EXPECT_THAT(refusal_of(bytes), testing::ContainsRegex("a.txt .* at byte 5: .*--encoding"));
  }
}

TEST(Documents, FilesComeFirstInOrderEachUnderItsPath) {
  const TempFolder folder;
  folder.write("docs/b é.txt", "second");
  folder.write("docs/a/z.txt", "first\r\n\r\n");
  const std::string binary = folder.write("docs/image.png", "\x89PNG\0\0\0\0\1\2\3"s);
  const std::string root = folder.path();
  EXPECT_EQ(compose_message({{root + "/docs"}}, "Why?").text,
            root + "/docs/a/z.txt:\nfirst\n\n" + root + "/docs/b é.txt:\nsecond\n\nWhy?");
  EXPECT_THAT(refusal([&] { compose_message({{binary}}, "Why?"); }),
              HasSubstr("image.png is an image"));
  EXPECT_THAT(refusal([&] { compose_message({{root + "/none"}}, "Why?"); }),
              HasSubstr("No such file"));
}

std::string random_rule(Random& random) {
  const std::vector<std::string> parts{"a", "b", "c.txt", "*", "*.txt", "**", "[ab]", "?"};
  std::string rule = std::string(random.chance(0.25) ? "!" : "") + (random.chance(0.2) ? "/" : "");
  for (int i = random.between(1, 3); i > 0; --i)
    rule += parts[random.between(0, 7)] + (i > 1 ? "/" : "");
  return rule + (random.chance(0.2) ? "/" : "") + (random.chance(0.1) ? "  " : "") + "\n";
}

TEST(Documents, AFolderListsWhatGitWould) {
  const TempFolder folder;
  const TempFolder outside;
  for (const char* name : {"c.txt", "a/c.txt", "a/d", "a/a/b", "a/b/c.txt", "a/b/a/c.txt", "b/a"}) {
    folder.write(name, "x");
  }
  const std::string listing = outside.path() / "listing";
  const std::string command = fmt::format(
      "cd '{}' && git init -q && git config core.excludesFile '{}' && "
      "git ls-files -o --exclude-standard -x '.*' > '{}'",
      folder.path().string(), (outside.path() / "global").string(), listing);
  Random random(5);
  for (int trial = 0; trial < 60; ++trial) {
    const std::string outer = random_rule(random) + "# note\n" + random_rule(random);
    const std::string inner = random_rule(random);
    folder.write(".gitignore", outer);
    folder.write("a/.gitignore", inner);
    folder.write(".git/info/exclude", random_rule(random));
    outside.write("global", random_rule(random));
    ASSERT_EQ(std::system(command.c_str()), 0);
    std::vector<std::filesystem::path> expected;
    std::istringstream lines(read_file(listing, kMiB));
    for (std::string line; std::getline(lines, line);) expected.push_back(folder.path() / line);
    EXPECT_THAT(list_files(folder.path()), testing::UnorderedElementsAreArray(expected))
        << outer << inner;
  }
}

TEST(Documents, HiddenAndExcludedFilesAreLeftOutUnlessNamed) {
  const TempFolder folder;
  for (const char* name : {".env", ".ssh/key", "a.txt", "b.log", "c/d.log", "c/e"})
    folder.write(name, "x");
  const std::string root = folder.path();
  EXPECT_EQ(compose_message({{root, root + "/.ssh"}, {"*.log", "/c/e"}}, "").text,
            root + "/a.txt:\nx\n\n" + root + "/.ssh/key:\nx\n\n");
}

TEST(Documents, TextInAnotherEncodingStopsAFolder) {
  const TempFolder folder;
  folder.write("a.txt", "fine");
  folder.write("b.txt", "first\nm\0o\0r\0e\0"s);
  EXPECT_THAT(refusal([&] { compose_message({{folder.path()}}, ""); }),
              HasSubstr("b.txt is not valid UTF-8"));
}

TEST(Documents, ALinkedWorkTreeHasItsRepositorysExclusions) {
  const TempFolder folder;
  folder.write("main/.git/info/exclude", "secret\n");
  folder.write("main/.git/worktrees/w/commondir", "../..\n");
  folder.write("w/.git", "gitdir: ../main/.git/worktrees/w\n");
  folder.write("w/secret", "x");
  EXPECT_THAT(list_files(folder.path() / "w"), testing::IsEmpty());
}

TEST(Documents, RulesAboveTheFolderCountWithinItsRepository) {
  const TempFolder folder;
  folder.write(".gitignore", "*.log\n");
  folder.write("src/a.log", "x");
  EXPECT_EQ(list_files(folder.path() / "src").size(), 1);
  folder.write(".git/HEAD", "");
  EXPECT_EQ(list_files(folder.path() / "src").size(), 0);
}

}  // namespace
}  // namespace sfi::test
