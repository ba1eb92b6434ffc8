// Queries lie along the vectors' lanes, so keys and values are broadcast as they are stored, and
// the softmax needs no sums across lanes.
#include <numbers>
#include <vector>

#include "kernels/cpu/attention_task.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kTileTokens = 64;

struct Panel {
  int64_t first_query, num_queries, width;
  int32_t first_position, last_position;  // the least and the greatest of its rows'
  float* queries;                         // [head_dim in words][width]
  float* output;                          // [head_dim][width]
  float* highest;                         // [width]
  float* sums;                            // [width]
};

class FlashTask {
 public:
  FlashTask(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch)
      : vector_(kernels.vector),
        matrix_(kernels.matrix(DType::bf16, task.head_dim())),
        squared_norms_(kernels.decode(task.args->heads).squared_norms),
        task_(task),
        size_(task.head_dim()),
        stride_(size_ + Scratch::kLineFloats) {
    const int64_t width = kPanelVectors * matrix_.lanes;
    const int64_t panel_size = (2 * size_ + 2) * width;
    const int64_t num_panels = ceil_div(task.num_queries, width);
    keys_ = scratch.get(kTileTokens * (2 * stride_ + width) + num_panels * panel_size);
    values_ = keys_ + kTileTokens * stride_;
    logits_ = values_ + kTileTokens * stride_;
    float* memory = logits_ + kTileTokens * width;
    std::fill_n(memory, num_panels * panel_size, 0.0F);
    for (int64_t i = 0; i < num_panels; ++i) {
      const int64_t first = panel_start(task.num_queries, matrix_.lanes, i);
      add_panel(first, panel_start(task.num_queries, matrix_.lanes, i + 1) - first,
                memory + i * panel_size);
    }
  }

  void add_page(int64_t index) {
    const AttentionPage& page = task_.page(index);
    const int64_t visible = visible_tokens(page, last_position_);
    for (int64_t first = 0; first < visible; first += kTileTokens) {
      const AttentionPage tile{0, page.first_position + static_cast<int32_t>(first),
                               static_cast<int32_t>(std::min(kTileTokens, visible - first)),
                               page.evidence_index};
      const Bf16* keys = task_.keys(index) + first * task_.row_size();
      const Bf16* values = task_.values(index) + first * task_.row_size();
      if (task_.is_int8()) {
        stage_int8(keys, values, tile.num_tokens);
      } else if (uses_pairs()) {
        stage_pairs(keys, values, tile.num_tokens);
      } else {
        vector_.widen_rows(keys, tile.num_tokens, size_, keys_, stride_);
        vector_.widen_rows(values, tile.num_tokens, size_, values_, stride_);
      }
      aim_at_next_tile(index, first);
      for (const Panel& panel : panels_) add_tile(tile, first, panel);
    }
    write_norms(index, visible);
  }

  void write_results(float* results) const {
    for (const Panel& panel : panels_) {
      for (int64_t column = 0; column < panel.num_queries; ++column, results += size_ + 1) {
        const float factor = 1 / panel.sums[column];
        for (int64_t i = 0; i < size_; ++i)
          results[i] = panel.output[i * panel.width + column] * factor;
        results[size_] =
            panel.highest[column] * std::numbers::ln2_v<float> + std::log(panel.sums[column]);
      }
    }
  }

 private:
  bool uses_pairs() const { return matrix_.values_per_word == 2; }

  void add_panel(int64_t first_query, int64_t num_queries, float* memory) {
    const int64_t width = round_up(num_queries, matrix_.lanes);
    Panel panel{first_query, num_queries, width, INT32_MAX, 0, memory, memory + size_ * width};
    panel.highest = panel.output + size_ * width;
    panel.sums = panel.highest + width;
    std::fill_n(panel.highest, width, RunningSoftmax{}.highest);
    for (int64_t column = 0; column < num_queries; ++column) {
      const int32_t position = task_.row(first_query + column).position;
      panel.first_position = std::min(panel.first_position, position);
      panel.last_position = std::max(panel.last_position, position);
      if (task_.row(first_query + column).evidence.offset >= 0)
        selecting_.push_back(first_query + column);
      pack_column(matrix_, task_.query_values(first_query + column), size_,
                  task_.scale() * std::numbers::log2e_v<float>, panel.queries + column, width);
    }
    last_position_ = std::max(last_position_, panel.last_position);
    panels_.push_back(panel);
  }

  // Sets `multiply` to fetch the tile after the one at `first_token` of that page.
  void aim_at_next_tile(int64_t page_index, int64_t first_token) {
    const int64_t next = first_token + kTileTokens;
    page_index += next / kPageTokens;
    num_fetched_ = page_index == task_.end_page ? kTileTokens : 0;
    if (num_fetched_ > 0) return;
    next_keys_ = task_.keys(page_index) + next % kPageTokens * task_.row_size();
    next_values_ = task_.values(page_index) + next % kPageTokens * task_.row_size();
  }

  void multiply(const PanelArgs& product) {
    constexpr int64_t kMostTokens = 6;  // a lone panel then fetches the whole tile
    const int64_t share = ceil_div(kMostTokens, std::ssize(panels_));
    matrix_.multiply_fetching(product, [&](int64_t /*row*/) {
      const int64_t count = std::min(share, kTileTokens - num_fetched_);
      if (count == 0) return false;
      const int64_t offset = num_fetched_ * task_.row_size();
      const int64_t bytes = count * task_.row_size() * int64_t{sizeof(Bf16)};
      prefetch_bytes(next_keys_ + offset, bytes);
      prefetch_bytes(next_values_ + offset, bytes);
      num_fetched_ += count;
      return true;
    });
  }

  // The sum over values runs along tokens, so their pairs are the same element of two tokens.
  void stage_pairs(const Bf16* keys, const Bf16* values, int64_t num_tokens) const {
    for (int64_t token = 0; token < num_tokens; ++token)
      matrix_.to_words(DType::bf16, keys + token * size_, size_, keys_ + token * stride_);
    for (int64_t token = 0; token < num_tokens; token += 2) {
      const Bf16* row = values + token * size_;
      float* words = values_ + token / 2 * stride_;
      if (token + 1 < num_tokens) {
        for (int64_t i = 0; i < size_; ++i) words[i] = pair_word(row[i], row[size_ + i]);
      } else {
        for (int64_t i = 0; i < size_; ++i) words[i] = pair_word(row[i], Bf16{0});
      }
    }
  }

  void stage_int8(const Bf16* keys, const Bf16* values, int64_t num_tokens) const {
    const auto key_to_words = uses_pairs() ? vector_.int8_to_pairs : vector_.int8_to_floats;
    for (int64_t token = 0; token < num_tokens; ++token) {
      key_to_words(keys + token * task_.row_size(), size_, keys_ + token * stride_);
      vector_.int8_to_floats(values + token * task_.row_size(), size_, values_ + token * stride_);
    }
    if (!uses_pairs()) return;
    if (num_tokens % 2 != 0) std::fill_n(values_ + num_tokens * stride_, size_, 0.0F);
    vector_.pair_rows(values_, ceil_div(num_tokens, 2), stride_);
  }

  void mask(const AttentionPage& tile, const Panel& panel, int64_t num_tokens) const {
    for (int64_t column = 0; column < panel.num_queries; ++column) {
      const int64_t seen = visible_tokens(tile, task_.row(panel.first_query + column).position);
      for (int64_t token = seen; token < num_tokens; ++token) {
        logits_[token * panel.width + column] = kMinusInfinity;
      }
    }
  }

  int64_t line_of(int64_t query) const {
    return task_.row(query).evidence.first_line + task_.head_in_group(query);
  }

  void write_logits(const AttentionPage& tile, int64_t first_token, const Panel& panel,
                    int64_t num_tokens) const {
    for (const int64_t query : selecting_) {
      const int64_t column = query - panel.first_query;
      if (column < 0 || column >= panel.num_queries) continue;
      float* to = evidence_line(*task_.args, task_.row(query).evidence, tile, task_.kv_head,
                                line_of(query)) +
                  first_token;
      for (int64_t token = 0; token < num_tokens; ++token)
        to[token] = logits_[token * panel.width + column] * std::numbers::ln2_v<float>;
    }
  }

  void write_norms(int64_t page_index, int64_t num_tokens) const {
    for (const int64_t query : selecting_) {
      const EvidencePlace& place = task_.row(query).evidence;
      if (line_of(query) != 0 || !place.needs_norms) continue;
      squared_norms_(task_.keys(page_index), num_tokens, size_,
                     evidence_line(*task_.args, place, task_.page(page_index), task_.kv_head,
                                   place.num_lines - 1));
    }
  }

  // `first_token` is the tile's place in its page.
  void add_tile(const AttentionPage& tile, int64_t first_token, const Panel& panel) {
    const int64_t num_tokens = visible_tokens(tile, panel.last_position);
    if (num_tokens == 0) return;
    const int64_t width = panel.width;
    multiply({keys_, stride_, 1, panel.queries, logits_, round_up(num_tokens, kBlockRows),
              size_ / matrix_.values_per_word, width, false});
    write_logits(tile, first_token, panel, num_tokens);
    if (visible_tokens(tile, panel.first_position) < num_tokens) mask(tile, panel, num_tokens);
    vector_.softmax_tile(
        {logits_, num_tokens, width, panel.highest, panel.sums, panel.output, size_});
    const int64_t depth = ceil_div(num_tokens, matrix_.values_per_word);
    if (uses_pairs()) {
      std::fill(logits_ + num_tokens * width, logits_ + 2 * depth * width, 0.0F);
      vector_.pair_rows(logits_, depth, width);
    }
    multiply({values_, 1, stride_, logits_, panel.output, size_, depth, width, true});
  }

  const VectorKernels& vector_;
  const MatrixKernels& matrix_;
  decltype(DecodeKernels::squared_norms) squared_norms_;
  const AttentionTask& task_;
  int64_t size_;
  int64_t stride_;           // between staged rows; padded to avoid cache conflicts
  float* keys_ = nullptr;    // [kTileTokens][stride_]
  float* values_ = nullptr;  // [kTileTokens][stride_]
  float* logits_ = nullptr;  // [kTileTokens][width]
  std::vector<Panel> panels_;
  std::vector<int64_t> selecting_;  // the queries that write evidence
  int32_t last_position_ = 0;
  const Bf16 *next_keys_ = nullptr, *next_values_ = nullptr;
  int64_t num_fetched_ = 0;  // of the next tile's tokens
};

}  // namespace

void run_flash_task(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch,
                    float* results) {
  FlashTask state(kernels, task, scratch);
  for (int64_t page = task.first_page; page < task.end_page; ++page) state.add_page(page);
  state.write_results(results);
}

}  // namespace sfi::cpu
