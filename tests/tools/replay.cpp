// Feeds given tokens through the engine, and writes down what the Python tests compare.
//
//   sfi_replay --list            prints the kinds of device
//   sfi_replay FOLDER            reads FOLDER/request.json, and writes beside it:
//     result.json   {"slow": [per token], "selected": [slow step * layer * KV head * budget]}
//     logits.f32    [token][vocabulary]
//     evidence.f32  [slow step * layer][KV head][line][position before the window], end to end

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "tests/support/cluster.h"

namespace sfi::test {
namespace {

void append(std::ofstream& file, const std::vector<float>& values) {
  file.write(reinterpret_cast<const char*>(values.data()),
             static_cast<std::streamsize>(values.size() * sizeof(float)));
}

void replay(const std::filesystem::path& folder) {
  const Json parsed = read_json_file(folder / "request.json");
  const JsonField given(parsed, "request.json");
  const bool is_int8 = given.at("kv_dtype").string() == name_of(KvType::int8);
  const Checkpoint checkpoint(given.at("model").string(), std::nullopt,
                              is_int8 ? KvType::int8 : KvType::bf16);
  const std::vector<Token> forced = given.at("forced").integers(0, kMaxVocabularySize);

  // One more token than is forced, so that the last of those gets its support as any other.
  SequenceRequest request{
      .prompt = given.at("prompt").integers(0, kMaxVocabularySize),
      .settings = {.max_tokens = static_cast<int32_t>(forced.size()) + 1, .ignore_eos = true}};
  read_options(given.at("sfi"), request.settings.options);
  Observations seen;
  force_tokens(seen, request.prompt_end(), forced);
  const int64_t length = request.prompt_end() + request.settings.max_tokens;
  const DeviceKind* device =
      find_device_kind(given.string_or("device", device_kinds().front().name));
  expect(device != nullptr, "a kind of device from --list");
  const ClusterSettings settings{
      .num_ranks = device->is_plentiful() ? static_cast<int>(given.at("ranks").integer(1, 16)) : 1,
      .pool_pages = 2 * ceil_div(length, kPageTokens) +
                    StateLayout(checkpoint.config()).live_pages(length, true),
      .weights =
          given.at("weight_dtype").string() == "int8" ? WeightType::int8 : WeightType::stored,
      .device = *device,
      .observations = &seen};
  const std::shared_ptr<Recorder> recorder = generate(checkpoint, settings, request);

  std::vector<bool> slow;
  std::ofstream logits(folder / "logits.f32", std::ios::binary);
  for (const auto& [position, token] : seen.forced) {
    slow.push_back(recorder->tokens.at(slow.size()).slow);
    append(logits, seen.logits.at(position));
  }
  std::ofstream evidence(folder / "evidence.f32", std::ios::binary);
  for (const std::vector<float>& layer : seen.evidence) append(evidence, layer);
  std::ofstream(folder / "result.json") << Json{{"slow", slow}, {"selected", seen.finished}};
}

}  // namespace
}  // namespace sfi::test

int main(int argc, char** argv) try {
  sfi::expect(argc == 2, "a folder or --list");
  if (std::string_view(argv[1]) != "--list") {
    sfi::test::replay(argv[1]);
    return 0;
  }
  for (const auto& kind : sfi::test::device_kinds()) std::cout << kind.name << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
