// What all ranks must have in common. Every rank makes the same calls, and they all throw an
// InputError that names the one that differs.
#pragma once

#include "cli/node.h"

namespace sfi {

// Of the flags that every rank acts on. Paths, sizes and threads may differ from host to host.
void require_same_flags(const Assembly& ranks, const NodeSettings& settings);

// Of its settings and its tokenizer.
void require_same_checkpoint(const Assembly& ranks, const std::filesystem::path& folder,
                             const Checkpoint& checkpoint);

// `own` is this rank's share of the checkpoint, and `identity` is its kv_identity.
void require_same_weights(const Assembly& ranks, const Mesh& mesh, int rank,
                          const Checkpoint& checkpoint, const HostWeights& own,
                          const Digest& identity);

}  // namespace sfi
