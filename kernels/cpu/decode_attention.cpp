#include <array>
#include <vector>

#include "kernels/cpu/attention_task.h"

namespace sfi::cpu {
namespace {

// Of each run, prefetched while the other half of the work goes on.
constexpr int64_t kLeadBytes = 1024;

// Tokens that are read in step with those of three other runs.
struct TokenRun {
  int64_t page_index;
  int64_t first_token;
  int64_t num_repeated;  // leading tokens that another run has too
};

using TokenRuns = std::array<TokenRun, kRuns>;

class DecodeTask {
 public:
  DecodeTask(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch)
      : vector_(kernels.vector),
        rows_(kernels.decode(task.args->heads, task.num_queries)),
        task_(task),
        size_(task.head_dim()),
        num_padded_(round_up(task.num_queries, rows_.group_size)),
        queries_(scratch.get(num_padded_ * (2 * size_ + kMixLine))),
        sums_(queries_ + num_padded_ * size_),
        logits_(sums_ + num_padded_ * size_),
        softmax_(task.num_queries) {
    const float scale = task.scale();
    std::fill(queries_, sums_, 0.0F);
    for (int64_t query = 0; query < task.num_queries; ++query) {
      const float* values = task.query_values(query);
      for (int64_t i = 0; i < size_; ++i) sums_[i] = values[i] * scale;
      const int64_t in_group = query % rows_.group_size;
      rows_.pack_input(sums_, size_, DType::bf16,
                       queries_ + (query - in_group) * size_ +
                           in_group * (vector_.f32.lanes / rows_.group_size));
      last_position_ = std::max(last_position_, task.row(query).position);
    }
    std::fill_n(sums_, task.num_queries * size_, 0.0F);
  }

  // Full pages are read four at a time, and any other as four quarters.
  void add_pages() {
    for (int64_t page = task_.first_page; page < task_.end_page;) {
      int64_t num_full = 0;
      while (num_full < kRuns && page + num_full < task_.end_page &&
             tokens_in(page + num_full) == kPageTokens) {
        ++num_full;
      }
      const bool whole_pages = num_full == kRuns;
      const Runs quarters{tokens_in(page)};
      TokenRuns runs{};
      for (int64_t run = 0; run < kRuns; ++run) {
        runs[run] = whole_pages ? TokenRun{page + run, 0, 0}
                                : TokenRun{page, quarters.first(run), quarters.num_repeated(run)};
      }
      if (quarters.steps > 0) add_runs(runs, whole_pages ? kPageTokens : quarters.steps);
      page += whole_pages ? kRuns : 1;
    }
  }

  void write_results(float* results) const {
    for (int64_t query = 0; query < task_.num_queries; ++query, results += size_ + 1) {
      const RunningSoftmax& softmax = softmax_[query];
      rows_.unmix(sums_ + query * size_, size_, 1 / softmax.sum, results);
      results[size_] = softmax.highest + std::log(softmax.sum);
    }
  }

 private:
  int64_t tokens_in(int64_t page) const { return visible_tokens(task_.page(page), last_position_); }

  void add_runs(const TokenRuns& runs, int64_t steps) {
    DotArgs dot{queries_, task_.num_queries, DType::bf16, {}, steps, size_, logits_, kMixLine};
    MixArgs mix{logits_, task_.num_queries, {}, steps, size_, sums_};
    for (int64_t run = 0; run < kRuns; ++run) {
      const int64_t offset = runs[run].first_token * task_.row_size();
      dot.runs[run] = task_.keys(runs[run].page_index) + offset;
      mix.runs[run] = task_.values(runs[run].page_index) + offset;
    }
    rows_.dot(dot);
    for (int64_t run = 0; run < kRuns; ++run) prefetch_bytes(mix.runs[run], kLeadBytes);
    const int64_t count = round_up(steps * kRuns, kLogitsMultiple);
    for (int64_t query = 0; query < task_.num_queries; ++query) {
      float* line = logits_ + query * kMixLine;
      if (task_.row(query).evidence.offset >= 0) write_evidence(runs, steps, query);
      mask(runs, steps, task_.row(query).position, line);
      std::fill(line + steps * kRuns, line + count, kMinusInfinity);
      const float shrink = vector_.softmax_line(line, count, softmax_[query], line);
      if (shrink == 1) continue;
      for (int64_t i = 0; i < size_; ++i) sums_[query * size_ + i] *= shrink;
    }
    const int64_t next = runs.back().page_index + 1;
    for (int64_t page = next; page < std::min(next + kRuns, task_.end_page); ++page)
      prefetch_bytes(task_.keys(page), kLeadBytes);
    rows_.mix(mix);
  }

  void mask(const TokenRuns& runs, int64_t steps, int32_t position, float* line) const {
    for (int64_t run = 0; run < kRuns; ++run) {
      const auto& [page, first_token, num_repeated] = runs[run];
      const int64_t seen =
          std::max<int64_t>(visible_tokens(task_.page(page), position) - first_token, 0);
      const int64_t hidden =
          std::clamp(hidden_tokens(task_.page(page), position, task_.args->window) - first_token,
                     num_repeated, steps);
      for (int64_t step = 0; step < hidden; ++step) line[step * kRuns + run] = kMinusInfinity;
      for (int64_t step = seen; step < steps; ++step) line[step * kRuns + run] = kMinusInfinity;
    }
  }

  void write_evidence(const TokenRuns& runs, int64_t steps, int64_t query) const {
    const EvidencePlace& place = task_.row(query).evidence;
    const int64_t line = place.first_line + task_.head_in_group(query);
    std::array<float*, kRuns> to{};
    for (int64_t run = 0; run < kRuns; ++run) {
      const int64_t page = runs[run].page_index;
      to[run] = evidence_line(*task_.args, place, task_.page(page), task_.kv_head, line) +
                runs[run].first_token;
      if (line != 0 || !place.needs_norms || (run > 0 && page == runs[0].page_index)) continue;
      rows_.squared_norms(
          task_.keys(page), tokens_in(page), size_,
          evidence_line(*task_.args, place, task_.page(page), task_.kv_head, place.num_lines - 1));
    }
    vector_.split_runs(logits_ + query * kMixLine, steps, to.data());
  }

  const VectorKernels& vector_;
  DecodeKernels rows_;
  const AttentionTask& task_;
  int64_t size_;
  int64_t num_padded_;  // the queries, rounded up to whole groups
  float* queries_;      // [queries][head_dim], scaled and packed
  float* sums_;         // [queries][head_dim]
  float* logits_;       // [queries][kMixLine], the runs interleaved
  std::vector<RunningSoftmax> softmax_;
  int32_t last_position_ = 0;
};

}  // namespace

void run_decode_task(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch,
                     float* results) {
  DecodeTask state(kernels, task, scratch);
  state.add_pages();
  state.write_results(results);
}

}  // namespace sfi::cpu
