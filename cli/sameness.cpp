#include "cli/sameness.h"

#include "common/files.h"

namespace sfi {
namespace {

constexpr const char* kRemedy = "Copy or download the checkpoint to that host again";

std::string short_hash(std::string_view bytes) { return "hash " + sha256_hex(bytes).substr(0, 12); }

std::string hash_file(const std::filesystem::path& path) {
  return std::filesystem::exists(path) ? short_hash(read_file(path, kGiB)) : "no such file";
}

}  // namespace

void require_same_flags(const Assembly& ranks, const NodeSettings& settings) {
  const std::initializer_list<std::pair<const char*, std::string>> flags{
      {"--device", settings.device},
      {"--tensor-parallel", settings.group_size ? std::to_string(*settings.group_size) : "none"},
      {"--peer-timeout", fmt::format("{:g}", settings.peer_timeout)},
      {"--max-context", settings.max_context ? std::to_string(*settings.max_context) : "none"},
      {"--rope-scaling", settings.rope_scaling.value_or("none")},
      {"--kv-dtype", name_of(settings.kv_type)},
      {"--weight-dtype", name_of(settings.weight_type)},
      {"--kv-disk", settings.tiers.sizes.disk == 0 ? "0" : "a disk tier"}};
  for (const auto& [flag, value] : flags)
    ranks.require_same(flag, value, "Give every rank the same flags");
}

void require_same_checkpoint(const Assembly& ranks, const std::filesystem::path& folder,
                             const Checkpoint& checkpoint) {
  for (const char* name : {"config.json", "generation_config.json", "tokenizer.json"}) {
    std::string hash;
    ranks.agree([&] { hash = hash_file(folder / name); });
    ranks.require_same(fmt::format("its checkpoint's {}", name), hash, kRemedy);
  }
  ranks.require_same("its checkpoint's number of tokens",
                     std::to_string(checkpoint.tokenizer().size()), kRemedy);
}

void require_same_weights(const Assembly& ranks, const Mesh& mesh, int rank,
                          const Checkpoint& checkpoint, const HostWeights& own,
                          const Digest& identity) {
  std::string text(identity.begin(), identity.end());
  for (const HostWeight& weight : own.tensors) {
    if (!weight.spec.makes_kv()) text += sha256_hex(as_text(weight.values.bytes));
  }
  if (mesh.split().is_whole()) {
    ranks.require_same("its checkpoint's weights", short_hash(text), kRemedy);
    return;
  }
  // The members of a group read different slices, so they compare the start of each tensor.
  std::string starts;
  for (const HostWeight& weight : checkpoint.weights().tensors) {
    starts += as_text(weight.values.bytes).substr(0, 256);
    checkpoint.let_go();
  }
  ranks.require_same("its checkpoint's weights", short_hash(starts), kRemedy);
  const std::vector<std::string> hashes = ranks.all_gather(sha256_hex(text));
  std::string of_group;
  for (const int member : mesh.members_of(mesh.group_of(rank))) of_group += hashes[member];
  ranks.require_same("the weights of its group", short_hash(of_group),
                     "Copy or download the checkpoint to that group's hosts again");
}

}  // namespace sfi
