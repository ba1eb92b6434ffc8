#include "tests/support/spy_device.h"

#include <algorithm>

#include "kernels/device_array.h"

namespace sfi::test {

DeviceMemory SpyDevice::allocate(int64_t bytes) {
  DeviceMemory memory = inner().allocate(bytes);
  const std::vector<std::byte> all_ones(bytes, std::byte{0xFF});  // NaN in f32 and in bf16
  inner().upload(all_ones, {memory.get(), bytes});
  return memory;
}

void SpyDevice::sample(const SampleArgs& args) {
  inner().sample(args);
  const std::vector<SampleRow> rows = sfi::download(inner(), args.rows);
  std::vector<Sampled> results = sfi::download(inner(), args.results);
  const std::lock_guard lock(seen_.mutex);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    seen_.logits[rows[i].position] = sfi::download(inner(), args.logits.slice(i, 1).data);
    if (const auto forced = seen_.forced.find(rows[i].position); forced != seen_.forced.end()) {
      results[i].chosen.token = forced->second;
    }
  }
  sfi::upload(inner(), results, args.results);
}

void SpyDevice::attend(const AttentionArgs& args) {
  const std::vector<AttentionGroup> groups = sfi::download(inner(), args.groups);
  inner().attend(args);
  const std::lock_guard lock(seen_.mutex);
  for (const AttentionGroup& group : groups) seen_.pages_read += group.num_pages;
}

void SpyDevice::sum_logits(const SumLogitsArgs& call) {
  const auto& [args, lse] = call;
  const std::vector<AttentionPage> pages = sfi::download(inner(), args.pages);
  const std::vector<float> evidence = sfi::download(inner(), args.evidence);
  const int64_t num_lines = int64_t{args.num_kv_heads} * (args.num_rows + 1);
  num_kv_heads_ = args.num_kv_heads;
  {
    const std::lock_guard lock(seen_.mutex);
    seen_.evidence.resize(std::max(seen_.evidence.size(), layers_scored_ + args.num_layers));
    for (int64_t layer = 0; layer < args.num_layers; ++layer) {
      std::vector<float>& whole = seen_.evidence[layers_scored_++];
      whole.resize(num_lines * args.end_candidate);
      for (int64_t page = 0; page < std::ssize(pages); ++page) {
        const int32_t first = pages[page].first_position;
        const int32_t count = std::min(args.end_candidate - first, pages[page].num_tokens);
        const float* lines = &evidence[layer * args.layer_stride + page * args.page_stride()];
        for (int64_t line = 0; line < num_lines && count > 0; ++line) {
          std::copy_n(lines + line * kPageTokens, count, &whole[line * args.end_candidate + first]);
        }
      }
    }
  }
  inner().sum_logits({args, lse});
}

void SpyDevice::pick_candidates(const PickArgs& args) {
  inner().pick_candidates(args);
  inner().synchronize();  // not under the lock: it waits for ranks that may need the lock first
  const int64_t layer_size = num_kv_heads_ * args.budget;
  const std::lock_guard lock(seen_.mutex);
  for (int64_t first = 0; first < args.selected.size(); first += layer_size) {
    std::ranges::transform(sfi::download(inner(), args.selected.subspan(first, layer_size)),
                           std::back_inserter(seen_.selected.emplace_back()), position_of);
  }
}

void SpyDevice::finish_selection(const FinishArgs& args) {
  inner().finish_selection(args);
  const std::vector<RankedCandidate> selection = sfi::download(inner(), args.selection);
  const std::lock_guard lock(seen_.mutex);
  std::ranges::transform(selection, std::back_inserter(seen_.finished), position_of);
}

}  // namespace sfi::test
