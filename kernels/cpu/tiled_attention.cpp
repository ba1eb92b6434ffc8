// Attention as two matrix products for each tile of tokens. Keys are transposed, so that tokens lie
// along the vectors' lanes: no count of queries then needs padding, and no logit a sum across
// lanes.
#include <numbers>
#include <numeric>
#include <vector>

#include "kernels/cpu/attention_task.h"

namespace sfi::cpu {
namespace {

constexpr int64_t kBandQueries = 8 * kBlockRows;  // their logits stay in the L1 cache
constexpr int64_t kQueriesAhead = 8;              // that are prefetched, since rows lie far apart
// Rows are padded, so that they do not all fall in a few sets of the cache.
constexpr int64_t kLine = kTileTokens + Scratch::kLineFloats;

constexpr auto kOnes = [] {
  std::array<float, kBandQueries> ones{};
  ones.fill(1);
  return ones;
}();
static_assert(kTileTokens == kBlockTokens);

// Queries that go through both products together.
struct Band {
  int64_t first, count;
  int32_t first_position = INT32_MAX, last_position = 0;  // the least and the greatest of its rows'
};

// A Prefetcher's strides while a tile's keys or values are staged, and while they are multiplied.
struct Pace {
  int64_t staging, product;
};

class TiledTask {
 public:
  TiledTask(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch)
      : vector_(kernels.vector),
        matrix_(kernels.attention(task.head_dim(), task.num_queries)),
        rows_(kernels.decode(task.args->heads)),
        task_(task),
        size_(task.head_dim()),
        stride_(size_ + Scratch::kLineFloats),
        num_parts_(uses_pairs() && task.num_queries <= kMaxPreciseRows ? 2 : 1),
        keys_(scratch.get((size_ + 2 * kBandQueries) * kLine + kTileTokens * stride_ +
                          task.num_queries * (2 * size_ + kMostLanes))),
        values_(keys_ + size_ * kLine),
        logits_(values_ + kTileTokens * stride_),
        weights_(logits_ + kBandQueries * kLine),
        queries_(weights_ + kBandQueries * kLine),
        output_(queries_ + task.num_queries * size_),
        sums_(output_ + task.num_queries * size_),
        highest_(task.num_queries, RunningSoftmax{}.highest) {
    std::fill_n(output_, task.num_queries * (size_ + kMostLanes), 0.0F);
    for (int64_t first = 0; first < task.num_queries; first += kBandQueries)
      add_band({first, std::min(kBandQueries, task.num_queries - first)});
    pace_ = even_pace();
  }

  void add_page(int64_t index) {
    for_each_tile(index, [&](const AttentionPage& tile, int64_t first) {
      if (needs_outputs_)
        stage_values(task_.values(index) + first * task_.row_size(), tile.num_tokens);
      next_keys_.stride = next_values_.stride = pace_.product;
      if (choice_.weighs_means()) weigh_means(task_.uses(index) + first);
      for (const Band& band : bands_) add_tile(tile, first, band);
    });
    write_norms(index, visible_tokens(task_.page(index), last_position_));
  }

  // Each query's log-sum-exp stands in for its highest logit, so that no weight needs dividing.
  void start_scoring(const ScoreBlocksArgs& args) {
    for (int64_t query = 0; query < task_.num_queries; ++query)
      highest_[query] =
          2 * args.lse_of(task_.row(query), task_.head(query)) * std::numbers::log2e_v<float>;
  }

  void score_page(int64_t index, float* scores) {
    std::fill_n(scores, kPageTokens, 0.0F);
    for_each_tile(index, [&](const AttentionPage& tile, int64_t first) {
      for (const Band& band : bands_) {
        find_logits(tile, first, band, tile.num_tokens);
        vector_.softmax_tile({logits_, kLine, band.count, false, &highest_[band.first],
                              sums_ + band.first * kMostLanes, output_, 0});
        Prefetcher idle{logits_};
        vector_.f32.multiply(
            {kOnes.data(), 0, logits_, kLine, scores + first, 0, 1, band.count, kTileTokens, true},
            idle);
      }
    });
  }

  void write_results(float* results) const {
    for (int64_t query = 0; query < task_.num_queries; ++query, results += size_ + 1) {
      const float sum = std::reduce(sums_ + query * kMostLanes, sums_ + (query + 1) * kMostLanes);
      if (needs_outputs_) rows_.unmix(output_ + query * size_, size_, 1 / sum, results);
      results[size_] = highest_[query] * std::numbers::ln2_v<float> + std::log(sum);
    }
  }

 private:
  bool uses_pairs() const { return matrix_.values_per_word == 2; }
  int64_t key_words() const { return size_ / matrix_.values_per_word; }

  // Tiles are numbered through the group's pages.
  bool skips(int64_t tile) const {
    return choice_.skips_blocks() &&
           task_.uses(tile / kBlocksPerPage)[tile % kBlocksPerPage] != BlockUse::whole;
  }

  // Stages each tile's keys, and calls `visit(tile, its place in the page)`.
  template <typename Visit>
  void for_each_tile(int64_t index, Visit visit) {
    const AttentionPage& page = task_.page(index);
    const int64_t visible = visible_tokens(page, last_position_);
    for (int64_t first = 0; first < visible; first += kTileTokens) {
      const int64_t number = index * kBlocksPerPage + first / kTileTokens;
      if (skips(number)) continue;
      const AttentionPage tile{0, page.first_position + static_cast<int32_t>(first),
                               static_cast<int32_t>(std::min(kTileTokens, visible - first)),
                               page.evidence_index};
      aim_ahead(number + 1);
      stage_keys(task_.keys(index) + first * task_.row_size(), tile.num_tokens);
      visit(tile, first);
    }
  }

  void add_band(Band band) {
    const float scale = task_.scale() * std::numbers::log2e_v<float>;
    for (int64_t query = band.first; query < band.first + band.count; ++query) {
      const AttentionRow& row = task_.row(query);
      band.first_position = std::min(band.first_position, row.position);
      band.last_position = std::max(band.last_position, row.position);
      if (row.evidence.offset >= 0) selecting_.push_back(query);
      const float* values = task_.query_values(query);
      prefetch_bytes(task_.query_values(std::min(query + kQueriesAhead, task_.num_queries - 1)),
                     size_ * int64_t{sizeof(float)});
      if (uses_pairs() && num_parts_ == 1) {
        vector_.round_to_pairs(values, size_, scale, queries_ + query * size_);
        continue;
      }
      for (int64_t i = 0; i < size_; ++i) values_[i] = values[i] * scale;
      matrix_.pack_input(values_, size_, DType::f32, queries_ + query * size_);
    }
    last_position_ = std::max(last_position_, band.last_position);
    bands_.push_back(band);
  }

  // Shares a tile's bytes between the two phases by their times.
  Pace even_pace() const {
    constexpr int64_t kStagingInQueries = 2;  // it takes about as long as their products
    const int64_t bytes = kTileTokens * task_.row_size() * int64_t{sizeof(Bf16)};
    const int64_t staged =
        task_.is_int8() ? 0 : bytes * kStagingInQueries / (kStagingInQueries + task_.num_queries);
    const int64_t steps =
        num_parts_ * matrix_.num_steps(task_.num_queries, key_words(), kTileTokens);
    const int64_t product = std::min(ceil_div(bytes - staged, steps), kCacheLineBytes);
    const int64_t left = std::max<int64_t>(bytes - steps * product, 0);
    return {ceil_div(left, bytes / kCacheLineBytes), product};
  }

  void aim_ahead(int64_t tile) {
    while (tile < task_.end_page * kBlocksPerPage && skips(tile)) ++tile;
    const int64_t page = std::min(tile / kBlocksPerPage, task_.end_page - 1);
    const int64_t offset = tile % kBlocksPerPage * kTileTokens * task_.row_size();
    next_keys_ = {task_.keys(page) + offset, pace_.staging};
    next_values_ = {task_.values(page) + offset, pace_.staging};
  }

  // It may read rows past `num_tokens`, whose logits are masked.
  void stage_keys(const Bf16* keys, int64_t num_tokens) {
    TransposeArgs args{keys, size_ / 2, num_tokens, size_ / 2, keys_, kLine, !uses_pairs()};
    if (task_.is_int8()) {
      const auto to_words = uses_pairs() ? vector_.int8_to_pairs : vector_.int8_to_floats;
      for (int64_t token = 0; token < num_tokens; ++token)
        to_words(keys + token * task_.row_size(), size_, values_ + token * stride_);
      args = {values_, stride_, num_tokens, key_words(), keys_, kLine, false};
    }
    Prefetcher idle{keys_};
    vector_.transpose(args, task_.is_int8() ? idle : next_keys_);
  }

  // The sum over values runs along tokens, so their pairs are the same element of two tokens.
  void stage_values(const Bf16* values, int64_t num_tokens) {
    if (!task_.is_int8()) {
      (uses_pairs() ? vector_.pair_values : vector_.widen_values)(values, num_tokens, size_,
                                                                  values_, stride_, next_values_);
      return;
    }
    for (int64_t token = 0; token < num_tokens; ++token)
      vector_.int8_to_floats(values + token * task_.row_size(), size_, values_ + token * stride_);
    if (!uses_pairs()) return;
    if (num_tokens % 2 != 0) std::fill_n(values_ + num_tokens * stride_, size_, 0.0F);
    vector_.pair_rows(values_, ceil_div(num_tokens, 2), stride_);
  }

  void weigh_means(const BlockUse* uses) {
    constexpr float kOffset = BlockChoice::kLogBlockTokens * std::numbers::log2e_v<float>;
    for (int64_t token = 0; token < kTileTokens; ++token)
      mean_offsets_[token] = uses[token] == BlockUse::mean ? kOffset : kMinusInfinity;
  }

  // `first_token` is the tile's place in its page.
  void find_logits(const AttentionPage& tile, int64_t first_token, const Band& band,
                   int64_t num_tokens) {
    for (int64_t part = 0; part < num_parts_; ++part) {
      matrix_.multiply(
          {queries_ + band.first * size_ + part * key_words(), size_, keys_, kLine, logits_, kLine,
           band.count, key_words(), round_up(num_tokens, matrix_.lanes), part > 0},
          next_keys_);
    }
    write_logits(tile, first_token, band, num_tokens);
    if (choice_.weighs_means())
      vector_.add_to_rows(mean_offsets_.data(), kTileTokens, logits_, band.count, kLine);
    if (visible_tokens(tile, band.first_position) < kTileTokens ||
        hidden_from(tile, band.last_position) > 0)
      mask(tile, band);
  }

  void add_tile(const AttentionPage& tile, int64_t first_token, const Band& band) {
    const int64_t num_tokens = visible_tokens(tile, band.last_position);
    if (num_tokens <= hidden_from(tile, band.first_position)) return;
    find_logits(tile, first_token, band, num_tokens);
    float* output = output_ + band.first * size_;
    vector_.softmax_tile({logits_, kLine, band.count, uses_pairs() && num_parts_ == 1,
                          &highest_[band.first], sums_ + band.first * kMostLanes, output,
                          needs_outputs_ ? size_ : 0});
    if (!needs_outputs_) return;
    for (int64_t row = 0; num_parts_ > 1 && row < band.count; ++row)
      matrix_.pack_input(logits_ + row * kLine, kTileTokens, DType::bf16, weights_ + row * kLine);
    for (int64_t part = 0; part < num_parts_; ++part) {
      matrix_.multiply(
          {num_parts_ > 1 ? weights_ + part * kTileTokens / 2 : logits_, kLine, values_, stride_,
           output, size_, band.count, ceil_div(num_tokens, matrix_.values_per_word), size_, true},
          next_values_);
    }
  }

  int hidden_from(const AttentionPage& tile, int32_t position) const {
    return hidden_tokens(tile, position, task_.args->window);
  }

  void mask(const AttentionPage& tile, const Band& band) const {
    for (int64_t row = 0; row < band.count; ++row) {
      float* line = logits_ + row * kLine;
      const int32_t position = task_.row(band.first + row).position;
      std::fill_n(line, hidden_from(tile, position), kMinusInfinity);
      std::fill(line + visible_tokens(tile, position), line + kTileTokens, kMinusInfinity);
    }
  }

  int64_t line_of(int64_t query) const {
    return task_.row(query).evidence.first_line + task_.head_in_group(query);
  }

  void write_logits(const AttentionPage& tile, int64_t first_token, const Band& band,
                    int64_t num_tokens) const {
    for (const int64_t query : selecting_) {
      const int64_t row = query - band.first;
      if (row < 0 || row >= band.count) continue;
      float* to = evidence_line(*task_.args, task_.row(query).evidence, tile, task_.kv_head,
                                line_of(query)) +
                  first_token;
      for (int64_t token = 0; token < num_tokens; ++token)
        to[token] = logits_[row * kLine + token] * std::numbers::ln2_v<float>;
    }
  }

  void write_norms(int64_t page_index, int64_t num_tokens) const {
    for (const int64_t query : selecting_) {
      const EvidencePlace& place = task_.row(query).evidence;
      if (line_of(query) != 0 || !place.needs_norms) continue;
      rows_.squared_norms(task_.keys(page_index), num_tokens, size_,
                          evidence_line(*task_.args, place, task_.page(page_index), task_.kv_head,
                                        place.num_lines - 1));
    }
  }

  const VectorKernels& vector_;
  const MatrixKernels& matrix_;
  const DecodeKernels& rows_;
  const AttentionTask& task_;
  const BlockChoice choice_ = task_.args->choice;
  const bool needs_outputs_ = task_.args->needs_outputs;
  int64_t size_;
  int64_t stride_;     // between staged values
  int64_t num_parts_;  // 2 if queries and weights keep what rounding to bf16 lost
  float* keys_;        // [key_words][kLine]
  float* values_;      // [tokens, or their pairs][stride_]
  float* logits_;      // [kBandQueries][kLine], in base 2
  float* weights_;     // the same, in two parts
  float* queries_;     // [queries][head_dim], scaled and packed
  float* output_;      // [queries][head_dim], in the order of `unmix`
  float* sums_;        // [queries][kMostLanes]
  std::vector<float> highest_;
  std::array<float, kTileTokens> mean_offsets_{};  // to the logits of a summary's tile
  std::vector<Band> bands_;
  std::vector<int64_t> selecting_;  // the queries that write evidence
  int32_t last_position_ = 0;
  Pace pace_{};
  Prefetcher next_keys_, next_values_;
};

}  // namespace

void run_tiled_task(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch,
                    float* results) {
  TiledTask state(kernels, task, scratch);
  for (int64_t page = task.first_page; page < task.end_page; ++page) state.add_page(page);
  state.write_results(results);
}

void run_scoring_task(const KernelSet& kernels, const ScoreBlocksArgs& args,
                      const AttentionTask& task, Scratch& scratch, float* scores) {
  TiledTask state(kernels, task, scratch);
  state.start_scoring(args);
  for (int64_t page = task.first_page; page < task.end_page; ++page)
    state.score_page(page, scores + (page - task.first_page) * kPageTokens);
}

}  // namespace sfi::cpu
