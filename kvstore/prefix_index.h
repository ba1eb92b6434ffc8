// The prefix cache's index: which pages hold which prompts. Rank 0 keeps it for all ranks.
#pragma once

#include <boost/container_hash/hash.hpp>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "common/range.h"
#include "kvstore/page_name.h"
#include "text/token.h"

namespace sfi {

// The names of a prompt's full pages. Each hashes the one before it with the page's tokens, so
// equal names mean equal prompts up to there.
struct PageNames {
  Tenant tenant{};
  Digest salt{};
  std::vector<Digest> pages;
  std::optional<Digest> root;  // what the first page's name hashes; empty if it shares no pages

  static Digest salt_of(std::string_view cache_salt);
  // `stays_in_memory` changes the names, so no other request can share those pages and store them.
  static PageNames of(std::span<const Token> prompt, std::string_view cache_salt,
                      const Tenant& tenant = {}, bool stays_in_memory = false);
  // Names the full pages of `tokens`, which are those that follow the pages named so far.
  void extend(std::span<const Token> tokens);
  // Gives those pages a sparse prefill's names. The pages that follow them are then never named.
  void fork_sparse(const Range& sparse, float threshold);
};

// A page of a prompt's KV. Every sequence with that prefix reads it, and may help to fill it.
struct SharedPage {
  Page page;
  bool is_in_pool = false;
  int32_t num_filled = 0;  // tokens that the plans so far have written
};

// A page in a pool has stopped or started being idle.
struct HoldChange {
  Page page;
  bool is_held;
};

// A page is held while some sequence uses it, and idle otherwise. The held pages of a prompt are
// always its first ones. Its idle pages may have gaps, which a later prefill fills. Calls that drop
// pages from the index return them, and the caller must remove them from their ranks' pools.
class PrefixIndex {
 public:
  // How many of the prompt's first pages are held.
  int64_t num_held(const PageNames& names) const;
  // Null if the page is not in the index. The pointer stays valid while the page is held.
  SharedPage* find(const Digest& name);
  const SharedPage* find(const Digest& name) const;
  // The rank for the prompt's first page, inferred from a sample of its cached pages, if any.
  std::optional<int32_t> first_owner(const PageNames& names, int num_ranks) const;

  // Adds a page found on disk as the newest idle page. Returns any of that name that it replaces.
  std::optional<Page> add_stored(const StoredPage& stored);
  // Adds a full page that a sequence has held as its own, as the newest idle page. It has no label
  // until `note_use` gives it one. Returns false, and does nothing, if that name is known.
  bool adopt(const StoredPage& own);
  // Holds each of a prompt's pages. `make(index)` creates any that is missing, or that is cached on
  // a rank other than `owner_of(index)`. Returns the pages that were replaced for that reason.
  std::vector<Page> hold(const PageNames& names, const std::function<int32_t(int64_t)>& owner_of,
                         const std::function<Page(int64_t)>& make);
  // Ends those holds. A page with no holder left becomes idle if it is full, or else is dropped.
  // It goes from the prompt's end, and calls `before(index)` for each page.
  std::vector<Page> release(const PageNames& names, const std::function<void(int64_t)>& before);
  // Makes the page the newest idle one, if it is idle.
  void touch(const Digest& name);
  // Drops the page that has been idle longest. There must be an idle page.
  Page evict();
  // Records a use of those pages that are known. Returns the full ones whose label needs writing:
  // they have none, it is over `leeway` nanoseconds behind, or this is the first use by a request
  // other than a job.
  std::vector<StoredPage> note_use(std::span<const Digest> names, const PageUse& use,
                                   int64_t leeway);
  // Returns what to store on disk about a page, and notes that the stored use is now up to date.
  StoredPage label(const Digest& name);
  // An erasure for jobs also takes every page without a label, since no job lists it yet.
  std::vector<Page> erase_idle(const Erasure& erasure);
  // Forgets the page if it is idle.
  std::optional<Page> forget_if_idle(PageId id);
  // If the page is held, an empty one with `new_id` takes its place.
  std::optional<Page> empty_if_held(PageId id, PageId new_id);

  // The changes between held and idle since the last call, in order.
  std::vector<HoldChange> take_changes() { return std::exchange(changes_, {}); }

  int64_t num_idle() const { return std::ssize(idle_); }
  int64_t num_idle_on(int rank) const;

 private:
  struct Entry : SharedPage {
    PageName name;
    PageUse use;
    std::optional<int64_t> labelled_at;  // the time of use in its label, if it has one
    int64_t num_holders = 0;
    std::optional<std::list<Digest>::iterator> place_in_idle;
  };

  Entry& insert(const Digest& name, const Entry& entry);
  Page erase(Digest name);
  void set_idle(const Digest& name, Entry& entry, bool is_idle);

  std::unordered_map<Digest, Entry, boost::hash<Digest>> entries_;
  std::unordered_map<PageId, Digest> names_;
  std::vector<HoldChange> changes_;
  std::unordered_map<int, int64_t> num_idle_;  // by rank
  std::list<Digest> idle_;                     // oldest first
};

}  // namespace sfi
