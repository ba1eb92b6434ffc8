// Which ranks form each group, and each ring.
#pragma once

#include <vector>

#include "comm/hosts.h"
#include "model/split.h"

namespace sfi {

// The ranks stand in a line of places, and each group is a run of those. The members of a group
// that together hold all heads have one ring index. They own the same pages and decode the same
// sequences, so the scheduler takes them for one rank. A ring joins the ranks with the same heads.
class Mesh {
 public:
  // Each host makes as many groups of its own as it can. The ranks that are left form the others.
  explicit Mesh(const Hosts& hosts, const Split& split = {});

  const Split& split() const { return split_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  int num_groups() const { return size() / split_.group_size; }
  int ring_size() const { return size() / split_.head_parts; }

  int group_of(int rank) const { return places_[rank] / split_.group_size; }
  int ring_index_of(int rank) const { return places_[rank] / split_.head_parts; }
  Share share_of(int rank) const { return {split_, places_[rank] % split_.group_size}; }
  // The ring indexes in the group of `rank`: one, unless its members share heads.
  Range sharers_of(int rank) const { return Range{group_of(rank), 1}.times(split_.num_sharers()); }

  // The number of groups whose members are not all on one host.
  int count_spread_groups(const Hosts& hosts) const;
  // The ranks of a group, by member.
  std::vector<int> members_of(int group) const;
  // The ranks of the ring that `rank` is in, by ring index.
  std::vector<int> ring_of(int rank) const;

 private:
  Split split_;
  std::vector<int> ranks_;   // by place
  std::vector<int> places_;  // by rank
};

}  // namespace sfi
