// Tensor parallelism: how a group of ranks divides a model.
#pragma once

#include <optional>
#include <vector>

#include "common/range.h"
#include "model/tensor_table.h"

namespace sfi {

// Every member of a group has its own part of the vocabulary, and of each MLP and expert. The KV
// heads are cut into `head_parts` equal sets, each with its query heads. Where members outnumber
// the sets, those with the same set are its "sharers": each has its own pages and its own rows.
struct Split {
  int group_size = 1;
  int head_parts = 1;

  // Empty if some member would have no part of an MLP or of the vocabulary.
  static std::optional<Split> of(const ModelConfig& config, int group_size);
  // The splits whose groups divide `num_ranks`, smallest first.
  static std::vector<Split> all_of(const ModelConfig& config, int num_ranks);
  // The one that --tensor-parallel names. Throws InputError with the values that work.
  static Split required(const ModelConfig& config, int num_ranks, int group_size);

  int num_sharers() const { return group_size / head_parts; }
  bool is_whole() const { return group_size == 1; }
  bool operator==(const Split&) const = default;
};

// Throws InputError, with the values that work, unless `group_size` divides `num_ranks`.
void check_group_size(int num_ranks, int group_size);

// As in "8 rank(s) in groups of 4".
std::string describe_layout(int num_ranks, int group_size);

// The part of a matrix that one member holds.
struct Slice {
  Range rows, columns;
  // The group adds up products whose columns are cut, so only one member adds their bias.
  bool keeps_bias = true;
};

// One member's part of a model.
struct Share {
  Split split;
  int member = 0;

  // Members differ by a few rows, and the last has as many as any but for a ragged end.
  static Share widest(const Split& split) { return {split, split.group_size - 1}; }

  int head_part() const { return member % split.head_parts; }
  // The model that this member runs: its own heads, and its own rows of MLPs and of the vocabulary.
  ModelConfig cut(const ModelConfig& whole) const;
  // `tensor` is of the whole model.
  Slice slice(const TensorSpec& tensor) const;
};

}  // namespace sfi
