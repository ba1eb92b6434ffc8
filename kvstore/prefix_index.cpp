#include "kvstore/prefix_index.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <utility>

namespace sfi {

Digest PageNames::salt_of(std::string_view cache_salt) {
  return sha256(std::string("salt:").append(cache_salt));
}

// The labels keep a salt from posing as a link of another chain.
PageNames PageNames::of(std::span<const Token> prompt, std::string_view cache_salt,
                        const Tenant& tenant, bool stays_in_memory) {
  PageNames names{tenant, salt_of(cache_salt)};
  Digest last = names.salt;
  const auto text_of = [](const Digest& digest) {
    return std::string(digest.begin(), digest.end());
  };
  if (tenant != Tenant{}) last = sha256("tenant:" + text_of(tenant) + text_of(last));
  if (stays_in_memory) last = sha256("memory:" + text_of(last));
  names.root = last;
  names.extend(prompt);
  return names;
}

void PageNames::extend(std::span<const Token> tokens) {
  for (; root && tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    const Digest& last = pages.empty() ? *root : pages.back();
    std::string link = "page:";
    link.append(last.begin(), last.end());
    link.append(reinterpret_cast<const char*>(tokens.data()), kPageTokens * sizeof(Token));
    pages.push_back(sha256(link));
  }
}

void PageNames::fork_sparse(const Range& sparse, float threshold) {
  pages.resize(sparse.end());
  for (Digest& name : std::span(pages).subspan(sparse.first))
    name = sparse_name(name, sparse.first, threshold);
  root.reset();
}

int64_t PrefixIndex::num_held(const PageNames& names) const {
  const auto is_held = [&](const Digest& name) {
    const auto found = entries_.find(name);
    return found != entries_.end() && found->second.num_holders > 0;
  };
  return std::ranges::partition_point(names.pages, is_held) - names.pages.begin();
}

SharedPage* PrefixIndex::find(const Digest& name) {
  return const_cast<SharedPage*>(std::as_const(*this).find(name));
}

const SharedPage* PrefixIndex::find(const Digest& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

// A request that waits asks in every round, so the steps grow with the index.
std::optional<int32_t> PrefixIndex::first_owner(const PageNames& names, int num_ranks) const {
  for (int64_t index = 0; index < std::ssize(names.pages); index += 1 + index / 32) {
    if (const SharedPage* found = find(names.pages[index]))
      return static_cast<int32_t>((found->page.owner + num_ranks - index % num_ranks) % num_ranks);
  }
  return std::nullopt;
}

int64_t PrefixIndex::num_idle_on(int rank) const {
  const auto found = num_idle_.find(rank);
  return found == num_idle_.end() ? 0 : found->second;
}

PrefixIndex::Entry& PrefixIndex::insert(const Digest& name, const Entry& entry) {
  names_.emplace(entry.page.id, name);
  return entries_.emplace(name, entry).first->second;
}

// `name` is a copy, since the caller's may be in what is erased.
Page PrefixIndex::erase(Digest name) {
  Entry& entry = entries_.at(name);
  set_idle(name, entry, false);
  names_.erase(entry.page.id);
  return entries_.extract(name).mapped().page;
}

void PrefixIndex::set_idle(const Digest& name, Entry& entry, bool is_idle) {
  if (is_idle == entry.place_in_idle.has_value()) return;
  num_idle_[entry.page.owner] += is_idle ? 1 : -1;
  if (is_idle) {
    entry.place_in_idle = idle_.insert(idle_.end(), name);
  } else {
    idle_.erase(*std::exchange(entry.place_in_idle, {}));
  }
}

std::optional<Page> PrefixIndex::add_stored(const StoredPage& stored) {
  const Digest& name = stored.name.name;
  const std::optional<Page> replaced =
      entries_.contains(name) ? std::optional(erase(name)) : std::nullopt;
  set_idle(name,
           insert(name, {{stored.page, true, kPageTokens}, stored.name, stored.use, stored.use.at}),
           true);
  return replaced;
}

bool PrefixIndex::adopt(const StoredPage& own) {
  if (entries_.contains(own.name.name)) return false;
  add_stored(own);
  entries_.at(own.name.name).labelled_at.reset();
  changes_.push_back({own.page, false});
  return true;
}

std::vector<Page> PrefixIndex::hold(const PageNames& names,
                                    const std::function<int32_t(int64_t)>& owner_of,
                                    const std::function<Page(int64_t)>& make) {
  std::vector<Page> freed;
  for (int64_t index = 0; index < std::ssize(names.pages); ++index) {
    const Digest& name = names.pages[index];
    if (const SharedPage* known = find(name);
        known != nullptr && known->page.owner != owner_of(index)) {
      expect(entries_.at(name).num_holders == 0, "held pages to be dealt in turn");
      freed.push_back(erase(name));
    }
    Entry& entry = entries_.contains(name)
                       ? entries_.at(name)
                       : insert(name, {{make(index)}, {name, names.salt, names.tenant}});
    if (entry.place_in_idle) changes_.push_back({entry.page, true});
    set_idle(name, entry, false);
    ++entry.num_holders;
  }
  return freed;
}

std::vector<Page> PrefixIndex::release(const PageNames& names,
                                       const std::function<void(int64_t)>& before) {
  std::vector<Page> freed;
  for (const Digest& name : std::views::reverse(names.pages)) {
    before(&name - names.pages.data());
    Entry& entry = entries_.at(name);
    if (--entry.num_holders > 0) continue;
    if (entry.num_filled == kPageTokens) {
      set_idle(name, entry, true);
      changes_.push_back({entry.page, false});
      continue;
    }
    if (entry.is_in_pool) freed.push_back(entry.page);
    erase(name);
  }
  return freed;
}

void PrefixIndex::touch(const Digest& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end() || !found->second.place_in_idle) return;
  for (const bool is_held : {true, false}) {
    set_idle(name, found->second, !is_held);
    changes_.push_back({found->second.page, is_held});
  }
}

Page PrefixIndex::evict() {
  expect(!idle_.empty(), "an idle page to make room");
  return erase(idle_.front());
}

std::vector<StoredPage> PrefixIndex::note_use(std::span<const Digest> names, const PageUse& use,
                                              int64_t leeway) {
  std::vector<StoredPage> outdated;
  for (const Digest& name : names) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) continue;
    Entry& entry = found->second;
    const bool is_news = !entry.labelled_at || use.at - *entry.labelled_at > leeway ||
                         (use.is_plain && !entry.use.is_plain);
    entry.use = {std::max(entry.use.at, use.at), entry.use.is_plain || use.is_plain};
    if (is_news && entry.num_filled == kPageTokens) outdated.push_back(label(name));
  }
  return outdated;
}

StoredPage PrefixIndex::label(const Digest& name) {
  Entry& entry = entries_.at(name);
  entry.labelled_at = entry.use.at;
  return {entry.page, entry.name, entry.use};
}

std::vector<Page> PrefixIndex::erase_idle(const Erasure& erasure) {
  std::vector<Page> freed;
  for (const Digest& name : std::vector(idle_.begin(), idle_.end())) {
    const Entry& entry = entries_.at(name);
    if (erasure.takes(entry.name, entry.use) || (erasure.is_for_jobs && !entry.labelled_at))
      freed.push_back(erase(name));
  }
  return freed;
}

std::optional<Page> PrefixIndex::forget_if_idle(PageId id) {
  const auto found = names_.find(id);
  if (found == names_.end() || entries_.at(found->second).num_holders > 0) return std::nullopt;
  return erase(found->second);
}

std::optional<Page> PrefixIndex::empty_if_held(PageId id, PageId new_id) {
  const auto found = names_.find(id);
  if (found == names_.end() || entries_.at(found->second).num_holders == 0) return std::nullopt;
  const Digest name = found->second;
  Entry entry = entries_.at(name);
  const Page old = erase(name);
  static_cast<SharedPage&>(entry) = {{new_id, old.owner, old.first_position, old.stays_in_memory}};
  insert(name, entry);
  return old;
}

}  // namespace sfi
