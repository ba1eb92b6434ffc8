// The page directory's part in saved states.
#include "coordinator/engine/page_directory.h"

namespace sfi {

std::vector<Digest> PageDirectory::find_state(const SequenceState& state, int64_t position) {
  const Digest& page = state.request.names.pages.at(position / kPageTokens - 1);
  if (state_.is_empty() || prefixes_.find(state_name(page, 0)) == nullptr) return {};
  std::vector<Digest> names(state_.saved_pages(position));
  for (int64_t part = 0; Digest & name : names) name = state_name(page, part++);
  return names;
}

bool PageDirectory::has_state(const SequenceState& state, int64_t position) {
  const std::vector<Digest> names = find_state(state, position);
  return !names.empty() && std::ranges::all_of(names, [&](const Digest& name) {
    return prefixes_.find(name) != nullptr;
  });
}

int32_t PageDirectory::last_saved(const SequenceState& state) {
  int32_t position = state.stored - state.stored % kPageTokens;
  while (position > state.length && !has_state(state, position)) position -= kPageTokens;
  return std::max(position, state.length);
}

std::vector<Page> PageDirectory::use_state(const SequenceState& state, int64_t position) {
  const std::vector<Digest> names = find_state(state, position);
  if (!names.empty()) note_use(names, use_by(state.request));
  std::vector<Page> pages;
  for (const Digest& name : names) {
    prefixes_.touch(name);
    if (const SharedPage* part = prefixes_.find(name)) pages.push_back(part->page);
  }
  return pages;
}

// The pages go round the ranks as if they followed the prompt's page.
std::vector<Page> PageDirectory::add_state(const SequenceState& state, int32_t position,
                                           std::span<const Page> kept) {
  if (has_state(state, position)) return {};
  const PageNames& names = state.request.names;
  const int64_t index = position / kPageTokens - 1;
  std::vector<Page> pages;
  for (int64_t part = 0; part < state_.saved_pages(position); ++part) {
    pages.push_back(new_page(state, index));
    pages.back().owner = owner_of(state, index + 1 + part);
  }
  for (int rank = 0; rank < std::ssize(num_in_pool_); ++rank) {
    const int64_t wanted = std::ranges::count(pages, rank, &Page::owner) +
                           std::ranges::count(kept, rank, &Page::owner);
    if (num_in_pool_[rank] - prefixes_.num_idle_on(rank) + wanted > pool_pages_) return {};
  }
  for (int64_t part = 0; const Page& page : pages) {
    const Digest name = state_name(names.pages[index], part++);
    take_room(page.owner, 1);
    if (const auto replaced =
            prefixes_.add_stored({page, {name, names.salt, names.tenant}, use_by(state.request)}))
      free({&*replaced, 1});
    sealed_.push_back(prefixes_.label(name));
  }
  return pages;
}

}  // namespace sfi
