#include <cstring>

#include "tests/support/checks.h"
#include "tests/support/tiny_checkpoint.h"

namespace sfi::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class BadCheckpoint : public testing::Test {
 protected:
  std::string refusal_now() const {
    return refusal([&] { tiny_.load(); });
  }
  std::string refusal_once_saved() const {
    tiny_.save();
    return refusal_now();
  }
  std::string refusal_with_weights(const std::string& bytes) const {
    tiny_.folder.write(kWeightsFile, bytes);
    return refusal_now();
  }

  TinyCheckpoint tiny_;
};

TEST_F(BadCheckpoint, EveryTensorsShapeIsCheckedAndNamed) {
  const Json good = tiny_.header;
  for (const auto& [name, tensor] : good.items()) {
    tiny_.header = good;
    tiny_.header[name]["shape"].back() = 7;
    EXPECT_THAT(refusal_once_saved(),
                AllOf(HasSubstr(name), HasSubstr("7]"), HasSubstr("config.json")));
    tiny_.header.erase(name);
    EXPECT_THAT(refusal_once_saved(), HasSubstr(name + " is missing"));
  }
}

TEST_F(BadCheckpoint, QuantisedTensors) {
  tiny_.header["lm_head.weight"]["dtype"] = "F8_E5M2";
  EXPECT_THAT(refusal_once_saved(), HasSubstr("F8_E5M2"));
}

TEST_F(BadCheckpoint, AGitLfsPointer) {
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
  tiny_.folder.write("tokenizer.json", pointer);
  EXPECT_THAT(refusal_now(), AllOf(HasSubstr("tokenizer.json"), HasSubstr("git lfs pull")));
  EXPECT_THAT(refusal_with_weights(pointer),
              AllOf(HasSubstr(kWeightsFile), HasSubstr("git lfs pull")));
}

TEST_F(BadCheckpoint, AFileCutOffAnywhere) {
  const std::string whole = safetensors_bytes(tiny_.header, tiny_.data);
  for (const size_t size :
       {size_t{0}, size_t{5}, size_t{100}, whole.size() / 2, whole.size() - 1}) {
    EXPECT_THAT(refusal_with_weights(whole.substr(0, size)),
                AllOf(HasSubstr(kWeightsFile), HasSubstr("cut off")))
        << size;
  }
}

TEST_F(BadCheckpoint, OffsetsThatOverflow) {
  EXPECT_THAT(refusal_with_weights(std::string(64, '\xFF')), HasSubstr("not a safetensors file"));
  for (const Json& offsets : {Json{0, UINT64_MAX}, Json{INT64_MAX, INT64_MAX}, Json{10, 2},
                              Json{-2, 126}, Json{0, 2}, Json::array({0})}) {
    tiny_.header["model.norm.weight"]["data_offsets"] = offsets;
    EXPECT_THAT(refusal_once_saved(), HasSubstr("model.norm.weight")) << offsets;
  }
}

TEST_F(BadCheckpoint, AFileThatCannotBeReached) {
  std::filesystem::remove(tiny_.folder.path() / kWeightsFile);
  std::filesystem::create_symlink(kWeightsFile, tiny_.folder.path() / kWeightsFile);
  EXPECT_THAT(refusal_now(), AllOf(HasSubstr("cannot read"), HasSubstr(kWeightsFile)));
}

TEST_F(BadCheckpoint, AShardOutsideTheFolder) {
  std::filesystem::remove(tiny_.folder.path() / kWeightsFile);
  EXPECT_THAT(refusal_now(), HasSubstr("holds neither"));
  for (const char* name : {"../other.safetensors", "/tmp/other.safetensors"}) {
    tiny_.folder.write(kWeightsIndexFile, Json{{"weight_map", {{"lm_head.weight", name}}}}.dump());
    EXPECT_THAT(refusal_now(), AllOf(HasSubstr("inside the checkpoint's folder"), HasSubstr(name)));
  }
}

TEST(Checkpoint, ATokenizerLargerThanTheModelIsRefused) {
  EXPECT_THAT(refusal([] { TinyCheckpoint(Json{{"vocab_size", 200}}).load(); }),
              HasSubstr("257 tokens"));
}

TEST(Checkpoint, AConfigWithAByteOrderMarkIsRead) {
  const TinyCheckpoint tiny;
  tiny.folder.write("config.json", "\xEF\xBB\xBF" + tiny.config.dump(2) + "\r\n");
  EXPECT_EQ(tiny.load().config().num_layers(), 2);
}

void expect_same_embedding(const Checkpoint& checkpoint, const TinyCheckpoint& tiny) {
  const std::span<const std::byte> bytes = checkpoint.weights().at(Role::embedding).values.bytes;
  EXPECT_EQ(reinterpret_cast<uintptr_t>(bytes.data()) % sizeof(Bf16), 0);
  EXPECT_EQ(std::memcmp(bytes.data(), tiny.data.data(), bytes.size()), 0);
}

TEST(Checkpoint, TensorsAtOddAddressesAreRead) {
  const TinyCheckpoint tiny;
  tiny.folder.write(kWeightsFile, safetensors_bytes(tiny.header, tiny.data, 9999));
  expect_same_embedding(tiny.load(), tiny);
}

TEST(Checkpoint, TensorsPastFourGibibytesAreRead) {
  constexpr int64_t kHole = 5 * kGiB;
  TinyCheckpoint tiny;
  for (Json& tensor : tiny.header) {
    for (Json& offset : tensor["data_offsets"]) offset = offset.get<int64_t>() + kHole;
  }
  const std::string head = safetensors_bytes(tiny.header, "");
  const std::filesystem::path path = tiny.folder.write(kWeightsFile, head);
  std::filesystem::resize_file(path, head.size() + kHole);
  std::ofstream(path, std::ios::binary | std::ios::app) << tiny.data;
  expect_same_embedding(tiny.load(), tiny);
}

}  // namespace
}  // namespace sfi::test
