// Which pages hold which prompts. Rank 0 keeps it, for all ranks' pools.
#pragma once

#include <boost/container_hash/hash.hpp>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvstore/page_name.h"
#include "text/token.h"

namespace sfi {

// The names of a prompt's full pages. Each hashes the one before it with the page's tokens, so
// equal names mean equal prompts up to there.
struct PageNames {
  Tenant tenant{};
  Digest salt{};
  std::vector<Digest> pages;

  static Digest salt_of(std::string_view cache_salt);
  // Pages that stay in memory have names of their own, so that no other request stores them.
  static PageNames of(std::span<const Token> prompt, std::string_view cache_salt,
                      const Tenant& tenant = {}, bool stays_in_memory = false);
};

// A page of dense KV that any sequence with its prefix reads, and may help to fill.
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

// A page is held only while all before it are. Idle ones may leave gaps, which a later prefill
// fills. The calls that forget pages return those that must leave their pools.
class PrefixIndex {
 public:
  // Of a chain's first pages.
  int64_t num_held(const PageNames& names) const;
  // Null unless it is known. It stays valid while it is held.
  SharedPage* find(const Digest& name);
  // The rank from which a chain's known pages were dealt, if a sample of them finds any.
  std::optional<int32_t> first_owner(const PageNames& names, int num_ranks) const;

  // As the most recently used of the idle pages. It replaces one of the same name.
  std::optional<Page> add_stored(const StoredPage& stored);
  // Takes a hold on each page. `make` gives a new one from its index; that also replaces an idle
  // one on another rank than its own.
  std::vector<Page> hold(const PageNames& names, const std::function<int32_t(int64_t)>& owner_of,
                         const std::function<Page(int64_t)>& make);
  // Full pages that nothing else holds become idle, and the others are forgotten.
  std::vector<Page> release(const PageNames& names);
  // The one that has been idle longest. There is one.
  Page evict();
  // Of held pages. Returns the full ones whose stored use is now out of date: by more than
  // `leeway` nanoseconds, or because this is the first plain one.
  std::vector<StoredPage> note_use(const PageNames& names, const PageUse& use, int64_t leeway);
  // Of a page that is known, which is then taken to be stored so.
  StoredPage label(const Digest& name);
  std::vector<Page> erase_idle(const Erasure& erasure);
  // Forgets the page if it is idle.
  std::optional<Page> forget_if_idle(PageId id);
  // If the page is held, an empty one with `new_id` takes its place.
  std::optional<Page> empty_if_held(PageId id, PageId new_id);

  // Since the last call, in order.
  std::vector<HoldChange> take_changes() { return std::exchange(changes_, {}); }

  int64_t num_idle() const { return std::ssize(idle_); }
  int64_t num_idle_on(int rank) const;

 private:
  struct Entry : SharedPage {
    PageName name;
    PageUse use;
    int64_t stored_use_at = 0;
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
