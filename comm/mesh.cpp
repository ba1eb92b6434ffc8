#include "comm/mesh.h"

#include <algorithm>

namespace sfi {

Mesh::Mesh(const Hosts& hosts, const Split& split) : split_(split), places_(hosts.size()) {
  std::vector<int> left;
  for (int first = 0, end = 0; first < std::ssize(hosts); first = end) {
    while (end < std::ssize(hosts) && hosts[end] == hosts[first]) ++end;
    const int grouped_end = end - (end - first) % split.group_size;
    for (int rank = first; rank < end; ++rank) (rank < grouped_end ? ranks_ : left).push_back(rank);
  }
  ranks_.insert(ranks_.end(), left.begin(), left.end());
  for (int place = 0; place < size(); ++place) places_[ranks_[place]] = place;
}

int Mesh::count_spread_groups(const Hosts& hosts) const {
  int count = 0;
  for (int first = 0; first < size(); first += split_.group_size)
    count += int{hosts[ranks_[first]] != hosts[ranks_[first + split_.group_size - 1]]};
  return count;
}

std::vector<int> Mesh::members_of(int group) const {
  const auto first = ranks_.begin() + int64_t{group} * split_.group_size;
  return {first, first + split_.group_size};
}

std::vector<int> Mesh::ring_of(int rank) const {
  std::vector<int> ring;
  for (int place = share_of(rank).head_part(); place < size(); place += split_.head_parts)
    ring.push_back(ranks_[place]);
  return ring;
}

}  // namespace sfi
