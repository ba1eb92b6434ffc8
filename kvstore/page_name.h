#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "common/sha256.h"
#include "kvstore/page_table.h"

namespace sfi {

// Whose jobs and pages something is. The first tenant, who owns all that was stored before there
// were others, is all zeros.
using Tenant = Digest;

// What a full page of a prompt is stored under.
struct PageName {
  Digest name{};  // see PageNames
  Digest salt{};  // from PageNames::salt_of
  Tenant tenant{};
};

// The pages of a state that was saved at a page's end have that page's name, with two bytes
// changed.
inline constexpr int64_t kMostStateParts = 0xFFFF;
inline constexpr size_t kStatePartByte = 6;

inline Digest state_name(Digest page, int64_t part) {
  page[kStatePartByte] ^= static_cast<uint8_t>(part + 1);
  page[kStatePartByte + 1] ^= static_cast<uint8_t>((part + 1) >> 8);
  return page;
}

// A sparse prefill's page has the dense page's name, with the next eight bytes changed by how many
// dense pages came first, which is never 0, and by the threshold.
inline constexpr size_t kForkByte = kStatePartByte + 2;
inline constexpr size_t kEndOfChangedBytes = kForkByte + 8;

inline Digest sparse_name(Digest page, int64_t num_dense, float threshold) {
  uint64_t change = uint64_t{std::bit_cast<uint32_t>(threshold)} << 32 | num_dense;
  for (size_t i = kForkByte; i < kEndOfChangedBytes; ++i, change >>= 8)
    page[i] ^= static_cast<uint8_t>(change);
  return page;
}

// Whether `name` is one of the sorted `pages`, or was made from one in either of those ways.
inline bool is_named_for(const Digest& name, const std::vector<Digest>& pages) {
  const auto before = [](const Digest& a, const Digest& b) {
    return std::lexicographical_compare(a.begin(), a.begin() + kStatePartByte, b.begin(),
                                        b.begin() + kStatePartByte);
  };
  return std::ranges::any_of(std::ranges::equal_range(pages, name, before),
                             [&](const Digest& page) {
                               return std::equal(page.begin() + kEndOfChangedBytes, page.end(),
                                                 name.begin() + kEndOfChangedBytes);
                             });
}

struct PageUse {
  int64_t at = 0;         // the last, in Unix nanoseconds
  bool is_plain = false;  // whether any request but a job has used it
};

// A full page of a prompt, as it goes to the disk or comes back. One that a rank found there at
// start has a negative id, unlike those of rank 0.
struct StoredPage {
  Page page;
  PageName name;
  PageUse use;

  // The least is the first to make room: a prompt goes from its end.
  std::pair<int64_t, int32_t> recency() const { return {use.at, -page.first_position}; }
};

// The full pages that an ended sequence left in the prefix cache, after those of its prompt.
struct AnswerPages {
  std::vector<Digest> names;
  PageUse use;
};

// Which idle pages to erase: those that meet every condition.
struct Erasure {
  std::optional<Tenant> tenant;
  std::optional<Digest> salt;
  int64_t used_before = INT64_MAX;
  // If set, only pages that `job_pages` names, and that no plain request has used.
  bool is_for_jobs = false;
  std::vector<Digest> job_pages;  // sorted

  bool is_expiry() const { return used_before != INT64_MAX; }
  bool takes(const PageName& name, const PageUse& use) const {
    return tenant.value_or(name.tenant) == name.tenant && salt.value_or(name.salt) == name.salt &&
           use.at < used_before &&
           (!is_for_jobs || (!use.is_plain && is_named_for(name.name, job_pages)));
  }
};

}  // namespace sfi
