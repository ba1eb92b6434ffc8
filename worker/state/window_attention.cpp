#include "worker/state/window_attention.h"

#include "worker/attention_tables.h"

namespace sfi {

// Each of `pages` is for one page of a slot, and so is each of `kv_offsets`.
struct WindowAttention::Tables {
  std::vector<AttentionGroup> groups;
  std::vector<AttentionRow> rows;  // one wave after another
  std::vector<std::vector<AttentionPage>> pages;
  std::vector<std::vector<int64_t>> kv_offsets;
};

WindowAttention::WindowAttention(Device& device, const Forward& forward, const PagePool& pool)
    : device_(device), forward_(forward), pool_(pool) {
  if (state_.num_slots > 0) frequencies_.assign(rotary_.frequencies);
  while (std::ssize(places_) < state_.slot_pages) places_.emplace_back(device);
}

// `run` lies within one page.
void WindowAttention::add_group(const Run& run, int32_t first_row, Wave& wave,
                                Tables& tables) const {
  const int32_t end = run.first_position + run.num_rows;
  const int32_t start =
      std::max(run.first_position + 1 - config_.window, 0) / kPageTokens * kPageTokens;
  tables.groups.push_back({static_cast<int32_t>(wave.table_rows.count), run.num_rows,
                           static_cast<int32_t>(tables.pages[0].size()),
                           static_cast<int32_t>(ceil_div(end - start, kPageTokens))});
  for (int64_t part = 0; part < state_.slot_pages; ++part) {
    const auto offset_of = [&](int32_t position) {
      return run.sequence->window_page_offsets.at(state_.slot_of(position) * state_.slot_pages +
                                                  part);
    };
    for (int32_t first = start; first < end; first += kPageTokens)
      tables.pages[part].push_back({offset_of(first), first, std::min(kPageTokens, end - first)});
    for (int32_t i = 0; i < run.num_rows; ++i) {
      tables.kv_offsets[part][first_row + i] =
          offset_of(run.first_position) +
          pool_.layout().row_offset(0, run.first_position % kPageTokens + i);
    }
  }
  for (int32_t row = first_row; row < first_row + run.num_rows; ++row)
    tables.rows.push_back(
        {row * config_.heads.query_size(), row, run.first_position + row - first_row});
  wave.table_rows.count += run.num_rows;
  ++wave.groups.count;
  if (wave.rows.empty() || wave.rows.back().end() != first_row) wave.rows.push_back({first_row, 0});
  wave.rows.back().count += run.num_rows;
}

void WindowAttention::prepare(std::span<const Run> runs) {
  std::vector<int32_t> positions;
  std::vector<std::vector<std::pair<Run, int32_t>>> by_wave;
  for (const auto& [sequence, first, count] : runs) {
    for (int32_t position = first; position < first + count; ++position) {
      const auto row = static_cast<int32_t>(positions.size());
      positions.push_back(position);
      if (position > first && position % kPageTokens != 0) continue;
      const size_t wave = position / kPageTokens - first / kPageTokens;
      by_wave.resize(std::max(by_wave.size(), wave + 1));
      const int32_t in_page =
          std::min(first + count - position, kPageTokens - position % kPageTokens);
      by_wave[wave].emplace_back(Run{sequence, position, in_page}, row);
    }
  }
  waves_.clear();
  has_turns_ = false;
  if (positions.empty()) return;

  Tables tables;
  tables.pages.resize(state_.slot_pages);
  tables.kv_offsets.resize(state_.slot_pages, std::vector<int64_t>(positions.size()));
  for (const auto& parts : by_wave) {
    Wave& wave = waves_.emplace_back(
        Wave{.groups = {std::ssize(tables.groups), 0}, .table_rows = {std::ssize(tables.rows), 0}});
    for (const auto& [run, first_row] : parts) add_group(run, first_row, wave, tables);
    wave.bounds = bounds_of(std::span(tables.groups).subspan(wave.groups.first));
    wave.bounds.group_pages = static_cast<int32_t>(state_.num_slots);
  }
  for (size_t part = 0; part < places_.size(); ++part) {
    places_[part].pages.assign(tables.pages[part]);
    places_[part].kv_offsets.assign(tables.kv_offsets[part]);
  }
  groups_.assign(tables.groups);
  queries_.resize(rows_.assign(tables.rows).size() * config_.heads.query_size());
  turns_.resize(positions_.assign(positions).size() * 2 * frequencies_.span().size());
}

void WindowAttention::attend(int layer, const Rows& projected, DeviceSpan<float> partials) {
  if (waves_.empty()) return;
  const int place = config_.place_of(layer);
  if (!std::exchange(has_turns_, true) || place == 0)  // a recording starts at the first layer
    device_.rotary({positions_.span(), frequencies_.span(), rotary_.magnitude, turns_.span()});
  const Places& places = places_[place / pool_.layout().num_layers];
  const Rows turns{turns_.span(), projected.count, 2 * frequencies_.span().size()};
  const Rows queries{queries_.span(), projected.count, config_.heads.query_size()};
  RotateArgs rotation = forward_.rotation(layer);
  rotation.kv = pool_.layer(place % pool_.layout().num_layers);
  for (const Wave& wave : waves_) {
    for (const auto& [first, count] : wave.rows) {
      rotation.projected = projected.slice(first, count);
      rotation.turns = turns.slice(first, count).data;
      rotation.queries = queries.slice(first, count).data;
      rotation.kv_offsets = places.kv_offsets.span().subspan(first, count);
      rotation.positions = positions_.span().subspan(first, count);
      device_.rotate(rotation);
    }
    device_.attend({.heads = config_.heads,
                    .queries = queries.data,
                    .kv = rotation.kv.data,
                    .groups = groups_.span().subspan(wave.groups.first, wave.groups.count),
                    .rows = rows_.span().subspan(wave.table_rows.first, wave.table_rows.count),
                    .pages = places.pages.span(),
                    .bounds = wave.bounds,
                    .partials = partials,
                    .scale = config_.layers[layer].attention.scale,
                    .window = config_.window});
  }
}

}  // namespace sfi
