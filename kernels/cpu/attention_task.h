// One thread's piece of an attention call, and the two kernels that run one.
#pragma once

#include "kernels/cpu/row_math.h"
#include "kernels/cpu/tuned.h"
#include "kernels/sparse_ops.h"

namespace sfi::cpu {

// A "query" is one head of one row. A group's queries for a KV head are numbered row by row.
struct AttentionTask {
  const AttentionArgs* args;
  const AttentionGroup* group;
  int64_t kv_head;
  int64_t first_query, num_queries;
  int64_t first_page, end_page;  // within the group
  bool tiled;
  int64_t result_offset;  // of [num_queries][head_dim + 1]: the output, then the log-sum-exp
  uint32_t group_size = args->heads.group_size();

  int64_t head_dim() const { return args->heads.head_dim; }
  bool is_int8() const { return args->heads.kv_type == KvType::int8; }
  int64_t row_size() const { return args->heads.kv_row_size(); }
  const AttentionRow& row(int64_t query) const {
    return args->rows
        .address()[group->first_row + static_cast<uint32_t>(first_query + query) / group_size];
  }
  int64_t head_in_group(int64_t query) const {
    return static_cast<uint32_t>(first_query + query) % group_size;
  }
  int64_t head(int64_t query) const { return kv_head * group_size + head_in_group(query); }
  const float* query_values(int64_t query) const {
    return args->queries.address() + row(query).query_offset + head(query) * head_dim();
  }
  const AttentionPage& page(int64_t index) const {
    return args->pages.address()[group->first_page + index];
  }
  const Bf16* keys(int64_t page_index) const {
    return args->kv.address() + page(page_index).offset +
           kv_head * KvRows::paged({}, row_size()).head_stride;
  }
  const Bf16* values(int64_t page_index) const {
    return keys(page_index) + KvRows::paged({}, row_size()).value_offset;
  }
  float scale() const { return args->scale; }
  const BlockUse* uses(int64_t page_index) const {
    return args->choice.of(*group, kv_head, args->heads.num_kv_heads,
                           page(page_index).evidence_index);
  }
};

// For few queries: streams each page past all of them.
void run_decode_task(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch,
                     float* results);

// For more queries: matrix products with each tile of tokens.
void run_tiled_task(const KernelSet& kernels, const AttentionTask& task, Scratch& scratch,
                    float* results);

// Writes the squares of each token's weights, summed over the task's queries: [pages][kPageTokens].
// For that, the task's scale is twice that of `args`.
void run_scoring_task(const KernelSet& kernels, const ScoreBlocksArgs& args,
                      const AttentionTask& task, Scratch& scratch, float* scores);

}  // namespace sfi::cpu
