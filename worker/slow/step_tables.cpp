#include "worker/slow/step_tables.h"

#include <map>

namespace sfi {

void StepTables::upload(const AttentionTables& whole, int64_t batch_blocks, int64_t block_size) {
  AttentionTables cut{.rows = whole.rows, .pages = whole.pages};
  std::vector<std::vector<AttentionGroup>> by_call(1);
  for (const AttentionGroup& group : whole.groups) {
    std::map<size_t, std::vector<AttentionPage>> pages{{0, {}}};
    for (AttentionPage page : std::span(whole.pages).subspan(group.first_page, group.num_pages)) {
      const std::optional<int64_t> index = index_in_stream(page.offset);
      if (index) page.offset = *index % batch_blocks * block_size;
      pages[index ? 1 + *index / batch_blocks : 0].push_back(page);
    }
    if (pages.size() == 1) {
      by_call[0].push_back(group);
      continue;
    }
    by_call.resize(std::max(by_call.size(), pages.rbegin()->first + 1));
    for (const auto& [index, own] : pages) {
      by_call[index].push_back({group.first_row, group.num_rows,
                                static_cast<int32_t>(cut.pages.size()),
                                static_cast<int32_t>(own.size())});
      cut.pages.insert(cut.pages.end(), own.begin(), own.end());
    }
  }
  calls_.clear();
  for (const std::vector<AttentionGroup>& groups : by_call) {
    calls_.push_back({std::ssize(cut.groups), std::ssize(groups), bounds_of(groups)});
    cut.groups.insert(cut.groups.end(), groups.begin(), groups.end());
  }
  all_ = tables_.upload(cut);
}

AttentionArgs StepTables::call(size_t index) const {
  const Call chosen = index < calls_.size() ? calls_[index] : Call{};
  AttentionArgs args = all_;
  args.groups = all_.groups.subspan(chosen.first_group, chosen.num_groups);
  args.bounds = chosen.bounds;
  return args;
}

}  // namespace sfi
