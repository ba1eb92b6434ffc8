#include "coordinator/engine/page_directory.h"

namespace sfi {

int32_t PageDirectory::owner_of(const SequenceState& state, int64_t index) const {
  return static_cast<int32_t>((state.reservation.first_owner + index) % std::ssize(num_in_pool_));
}

Page PageDirectory::new_page(const SequenceState& state, int64_t index) {
  return {next_page_++, owner_of(state, index), static_cast<int32_t>(index * kPageTokens),
          state.request.stays_in_memory};
}

void PageDirectory::free(std::span<const Page> pages) {
  for (const Page& page : pages) --num_in_pool_[page.owner];
  freed_.insert(freed_.end(), pages.begin(), pages.end());
}

void PageDirectory::take_room(int rank, int64_t num_pages) {
  for (num_in_pool_[rank] += num_pages; num_in_pool_[rank] > pool_pages_;) {
    const Page evicted = prefixes_.evict();
    free({&evicted, 1});
  }
}

void PageDirectory::add_stored(std::vector<StoredPage> pages) {
  std::ranges::sort(pages, {}, &StoredPage::recency);
  for (const StoredPage& stored : pages) {
    ++num_in_pool_[stored.page.owner];
    if (const std::optional<Page> replaced = prefixes_.add_stored(stored)) free({&*replaced, 1});
  }
}

void PageDirectory::set_pool_pages(int64_t num_pages) {
  pool_pages_ = num_pages;
  for (int rank = 0; rank < std::ssize(num_in_pool_); ++rank) take_room(rank, 0);
}

int64_t PageDirectory::most_in_use() const {
  int64_t most = 0;
  for (int rank = 0; rank < std::ssize(num_in_pool_); ++rank)
    most = std::max(most, num_in_pool_[rank] - prefixes_.num_idle_on(rank));
  return most;
}

// A request's shorter retention is applied by backdating the use.
PageUse PageDirectory::use_by(const SequenceRequest& request) const {
  const int64_t time = unix_nanoseconds() - std::max<int64_t>(retention_ - request.retention, 0);
  return {std::max<int64_t>(time, 1), !request.party.is_job};
}

// Each update costs a disk write, so a use is recorded on disk only if it is newer by a thousandth
// of the retention.
void PageDirectory::note_use(std::span<const Digest> names, const PageUse& use) {
  std::ranges::copy(prefixes_.note_use(names, use, retention_ / 1000), std::back_inserter(sealed_));
}

void PageDirectory::admit(SequenceState& state) {
  free(prefixes_.hold(
      state.request.names, [&](int64_t index) { return owner_of(state, index); },
      [&](int64_t index) { return new_page(state, index); }));
  note_use(state.request.names.pages, use_by(state.request));
  for (int64_t count = std::ssize(state.request.names.pages); count > 0; --count)
    use_state(state, count * kPageTokens);
  take_room(state.reservation.decoding_rank, state.reservation.num_state_pages);
  for (int rank = 0; rank < std::ssize(num_in_pool_); ++rank)
    take_room(rank, state.reservation.num_summary_pages);
}

void PageDirectory::hold_working_set(SequenceId id, SequenceState& state, bool holds, Plan& plan) {
  const int64_t count = holds ? state.reservation.num_working_pages : 0;
  if (count == state.num_working_pages) return;
  take_room(state.reservation.decoding_rank, count - std::exchange(state.num_working_pages, count));
  plan.working_pages.push_back({id, static_cast<int32_t>(count)});
  state.selected_at.reset();
}

void PageDirectory::add_pages(SequenceId id, SequenceState& state, int64_t length, Plan& plan) {
  const std::vector<Digest>& names = state.request.names.pages;
  for (; state.num_pages * kPageTokens < length; ++state.num_pages) {
    NewPage added{.sequence = id};
    if (state.num_pages < std::ssize(names)) {
      SharedPage& shared = *prefixes_.find(names[state.num_pages]);
      added.page = shared.page;
      added.is_in_pool = std::exchange(shared.is_in_pool, true);
    } else {
      added.page = state.own_pages.emplace_back(new_page(state, state.num_pages));
    }
    if (!added.is_in_pool) take_room(added.page.owner, 1);
    plan.pages.push_back(added);
  }
}

// In sfi mode, fast steps made the answer's KV from part of the context.
AnswerPages PageDirectory::keep_answer(SequenceState& state) {
  const SequenceRequest& request = state.request;
  const int64_t num_shared = std::ssize(request.names.pages);
  const int64_t num_full = state.stored / kPageTokens;
  if (state.options().mode == Mode::sfi || num_full <= num_shared) return {};
  std::vector<Token> tokens(request.prompt.begin() + num_shared * kPageTokens,
                            request.prompt.end());
  tokens.insert(tokens.end(), state.generated.begin(), state.generated.end());
  PageNames names = request.names;
  names.extend(std::span(tokens).first((num_full - num_shared) * kPageTokens));
  AnswerPages answer{{names.pages.begin() + num_shared, names.pages.end()}, use_by(request)};
  // The last page becomes idle first, and so is the first to make room.
  for (int64_t index = std::ssize(answer.names) - 1; index >= 0; --index) {
    const auto own = state.own_pages.begin() + index;
    if (prefixes_.adopt({*own, {answer.names[index], names.salt, names.tenant}, answer.use}))
      state.own_pages.erase(own);
  }
  if (!request.party.is_job) note_use(answer.names, answer.use);
  return answer;
}

void PageDirectory::release(SequenceState& state) {
  num_in_pool_[state.reservation.decoding_rank] -=
      state.num_working_pages + state.reservation.num_state_pages;
  for (int64_t& count : num_in_pool_) count -= state.reservation.num_summary_pages;
  free(state.own_pages);
  note_use(state.request.names.pages, use_by(state.request));
  // A saved state makes room just before the page that it follows.
  free(prefixes_.release(state.request.names,
                         [&](int64_t index) { use_state(state, (index + 1) * kPageTokens); }));
}

SharedPage* PageDirectory::frontier(const SequenceState& state) {
  const std::vector<Digest>& names = state.request.names.pages;
  const int64_t index = state.length / kPageTokens;
  return index < std::ssize(names) ? prefixes_.find(names[index]) : nullptr;
}

int32_t PageDirectory::first_unfilled(const SequenceState& state) {
  const std::vector<Digest>& names = state.request.names.pages;
  for (size_t index = state.length / kPageTokens; index < names.size(); ++index) {
    const SharedPage& shared = *prefixes_.find(names[index]);
    if (shared.num_filled < kPageTokens) return shared.page.first_position + shared.num_filled;
  }
  return static_cast<int32_t>(names.size() * kPageTokens);
}

int64_t PageDirectory::rows_to_fill(const SequenceState& state, int64_t num_rows) {
  const std::vector<Digest>& names = state.request.names.pages;
  const int64_t end = std::min(std::ssize(names), ceil_div(state.length + num_rows, kPageTokens));
  for (int64_t index = state.stored / kPageTokens + 1; index < end; ++index) {
    if (prefixes_.find(names[index])->num_filled > 0) return index * kPageTokens - state.length;
  }
  return num_rows;
}

void PageDirectory::note_written(const SequenceState& state, int64_t end) {
  const PageNames& names = state.request.names;
  if (end <= state.stored) return;
  for (int64_t index = state.stored / kPageTokens;
       index < std::min(std::ssize(names.pages), ceil_div(end, kPageTokens)); ++index) {
    SharedPage& shared = *prefixes_.find(names.pages[index]);
    shared.num_filled =
        static_cast<int32_t>(std::min<int64_t>(end - index * kPageTokens, kPageTokens));
    if (shared.num_filled == kPageTokens) sealed_.push_back(prefixes_.label(names.pages[index]));
  }
}

std::set<PageId> PageDirectory::forget_idle(const LostPages& lost) {
  std::set<PageId> others;
  for (const PageId id : lost) {
    if (const std::optional<Page> page = prefixes_.forget_if_idle(id)) {
      free({&*page, 1});
    } else {
      others.insert(id);
    }
  }
  return others;
}

std::optional<PageId> PageDirectory::newest_used(const SequenceState& state,
                                                 const std::set<PageId>& ids) {
  std::optional<PageId> newest;
  const auto look_at = [&](const Page& page) {
    if (page.first_position < state.reached() && ids.contains(page.id))
      newest = std::max(newest.value_or(page.id), page.id);
  };
  for (const Digest& name : state.request.names.pages) look_at(prefixes_.find(name)->page);
  for (const Page& page : state.own_pages) look_at(page);
  return newest;
}

void PageDirectory::add_written(const SequenceState& state, const Span& span,
                                std::set<PageId>& ids) {
  const std::vector<Digest>& names = state.request.names.pages;
  const int64_t end = std::min(std::ssize(names), ceil_div(span.end_position(), kPageTokens));
  const int32_t first = std::max(span.first_position, span.first_unstored);
  for (int64_t index = first / kPageTokens; index < end; ++index)
    ids.insert(prefixes_.find(names[index])->page.id);
}

void PageDirectory::empty(const std::set<PageId>& ids) {
  std::erase_if(sealed_, [&](const StoredPage& sealed) { return ids.contains(sealed.page.id); });
  for (const PageId id : ids) {
    if (const std::optional<Page> page = prefixes_.empty_if_held(id, next_page_++))
      free({&*page, 1});
  }
}

int64_t PageDirectory::erase_idle(const Erasure& erasure) {
  const std::vector<Page> pages = prefixes_.erase_idle(erasure);
  free(pages);
  return std::ssize(pages);
}

}  // namespace sfi
