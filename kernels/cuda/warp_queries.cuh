// The part of flash attention that every kernel shares: a warp's 16 queries, their softmax and
// their sums, all in registers.
//
// Fragments follow mma.m16n8k16. With g = lane / 4 and t = lane % 4, a lane holds rows g and g + 8,
// and in each 8 columns, columns 2t and 2t + 1.
#pragma once

#include "kernels/cuda/attention_splits.cuh"

namespace sfi::cuda {

inline constexpr int kWarpQueries = 16;

// Some successive tokens of a page, as the columns of a warp's logits.
struct Columns {
  int first_token;  // in the page, of column 0. It is negative if that column is before the page.
  int first_position;  // of column 0
  int begin, end;      // of the columns that count
  int evidence_index;
};

// A row's line of evidence for one page and KV head.
__device__ inline float* evidence_line(const AttentionArgs& args, const EvidencePlace& place,
                                       int page, int kv_head, int line) {
  const int64_t list = int64_t{page} * args.heads.num_kv_heads + kv_head;
  return args.evidence.address() + place.offset + (list * place.num_lines + line) * kPageTokens;
}

// Writes a key's squared norm for each sequence whose first query is among `queries`.
__device__ inline void write_norm(const SplitAttention& p, const QuerySlice& queries, int page,
                                  int token, float squares) {
  const int group_size = p.args.heads.group_size();
  for (int query = (queries.first + group_size - 1) / group_size * group_size; query < queries.end;
       query += group_size) {
    const EvidencePlace& place = p.row(queries.group, query).evidence;
    if (place.offset >= 0 && place.first_line == 0)
      evidence_line(p.args, place, page, queries.kv_head, place.num_lines - 1)[token] = squares;
  }
}

__device__ inline float squares_of(const uint4& words) {
  const auto of_pair = [](uint32_t pair) {
    return low_bf16(pair) * low_bf16(pair) + high_bf16(pair) * high_bf16(pair);
  };
  return of_pair(words.x) + of_pair(words.y) + of_pair(words.z) + of_pair(words.w);
}

// Logits as the first operand of the product with the values.
template <int kOctets>
__device__ void pack_weights(const float (&logits)[kOctets][4],
                             uint32_t (&weights)[kOctets / 2][4]) {
  SFI_UNROLL
  for (int i = 0; i < 2 * kOctets; ++i)
    weights[i / 4][i % 4] = pack_bf16(logits[i / 2][i % 2 * 2], logits[i / 2][i % 2 * 2 + 1]);
}

template <int kDim>
class WarpQueries {
 public:
  static constexpr int kSteps = kDim / 16;  // of the sum over a head

  uint32_t queries[kSteps][4] = {};
  float output[kDim / 8][4] = {};

  // Takes the queries from `first` on. It reads only tables, so it need not wait for any kernel.
  __device__ WarpQueries(const SplitAttention& p, const QuerySlice& slice, int first) : p_(p) {
    SFI_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = query_of(first, half);
      if (query >= slice.end) continue;
      const AttentionRow& row = p.row(slice.group, query);
      Row& own = rows_[half];
      own.position = row.position;
      own.query = p.args.queries.address() + row.query_offset +
                  p.head(slice.kv_head, query) * kDim + column();
      if (row.evidence.offset < 0) continue;
      own.page_stride = p.args.heads.num_kv_heads * row.evidence.num_lines * kPageTokens;
      own.logits = evidence_line(p.args, row.evidence, 0, slice.kv_head,
                                 row.evidence.first_line + query % p.args.heads.group_size());
    }
    least_position_ = warp_reduce(Min()(rows_[0].position, rows_[1].position), Min());
  }

  __device__ static int query_of(int first, int half) {
    return first + half * 8 + lane_index() / 4;
  }

  __device__ void load() {
    SFI_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (rows_[half].query == nullptr) continue;
      SFI_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const float2 low = *reinterpret_cast<const float2*>(rows_[half].query + step * 16);
        const float2 high = *reinterpret_cast<const float2*>(rows_[half].query + step * 16 + 8);
        queries[step][half] = pack_bf16(low.x, low.y);
        queries[step][2 + half] = pack_bf16(high.x, high.y);
      }
    }
  }

  // Keeps the logits for the Selector, masks them, and turns them into weights. `shrink_output`
  // must follow before they are multiplied by the values.
  template <bool kMaySelect = true, int kOctets>
  __device__ void weigh(float (&logits)[kOctets][4], const Columns& columns) {
    if constexpr (kMaySelect) {
      keep_logits<0>(logits, columns);
      keep_logits<1>(logits, columns);
    }
    if ((columns.begin > 0) | (columns.end < 8 * kOctets) | (p_.args.window != kNoWindow) |
        (columns.first_position + (8 * kOctets - 1) > least_position_)) {
      mask<0>(logits, columns);
      mask<1>(logits, columns);
    }
    softmax<0>(logits);
    softmax<1>(logits);
  }

  // After the first tiles, few raise any row's highest logit.
  __device__ void shrink_output() {
    if (__ballot_sync(kWholeWarp, rows_[0].shrink != 1 || rows_[1].shrink != 1) == 0) return;
    SFI_UNROLL
    for (int i = 0; i < kDim / 2; ++i) output[i / 4][i % 4] *= rows_[i % 4 / 2].shrink;
  }

  // `to` is null for a row past the slice's end.
  template <int kHalf>
  __device__ void write_row(const HeadPartial& to) const {
    constexpr float kLn2 = 0.69314718F;
    const float sum = warp_reduce<4>(rows_[kHalf].sum, Add());
    if (to.output == nullptr) return;
    const float factor = sum == 0 ? 0 : 1 / sum;
    SFI_UNROLL
    for (int i = 0; i < kDim / 8; ++i) {
      *reinterpret_cast<float2*>(to.output + i * 8 + column()) = {
          output[i][2 * kHalf] * factor, output[i][2 * kHalf + 1] * factor};
    }
    if (column() == 0) *to.lse = rows_[kHalf].highest * kLn2 + logf(sum);
  }

 private:
  // What a lane knows of one of its two rows. A row past the slice's end has a query of zeros.
  struct Row {
    const float* query = nullptr;
    int position = INT32_MAX - kPageTokens;
    float* logits = nullptr;  // its line of evidence in the first page
    int page_stride = 0;
    float highest = kLowest;  // in base 2
    float sum = 0;            // this lane's part
    float shrink = 1;         // of the weights before the last call of `weigh`
  };

  __device__ static int column() { return lane_index() % 4 * 2; }

  template <int kHalf, int kOctets>
  __device__ void keep_logits(const float (&logits)[kOctets][4], const Columns& columns) const {
    const Row& row = rows_[kHalf];
    if (row.logits == nullptr) return;
    const float scale = p_.args.scale;
    float* line = row.logits + int64_t{columns.evidence_index} * row.page_stride +
                  (columns.first_token + column());
    if (columns.begin == 0) {
      SFI_UNROLL
      for (int n = 0; n < kOctets; ++n) {
        *reinterpret_cast<float2*>(line + n * 8) = {logits[n][2 * kHalf] * scale,
                                                    logits[n][2 * kHalf + 1] * scale};
      }
      return;
    }
    const int begin = columns.begin - column();
    SFI_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int at = i / 2 * 8 + i % 2;
      if (at >= begin) line[at] = logits[i / 2][2 * kHalf + i % 2] * scale;
    }
  }

  template <int kHalf, int kOctets>
  __device__ void mask(float (&logits)[kOctets][4], const Columns& columns) const {
    const int past_row = rows_[kHalf].position + 1 - columns.first_position;
    const int begin = Max()(past_row - p_.args.window, columns.begin) - column();
    const int end = Min()(past_row, columns.end) - column();
    SFI_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int at = i / 2 * 8 + i % 2;
      if (at < begin || at >= end) logits[i / 2][2 * kHalf + i % 2] = kMinusInfinity;
    }
  }

  template <int kHalf, int kOctets>
  __device__ void softmax(float (&logits)[kOctets][4]) {
    const float scale = p_.args.scale * kLog2E;
    Row& row = rows_[kHalf];
    float highest = kMinusInfinity;
    SFI_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i)
      highest = fmaxf(highest, logits[i / 2][2 * kHalf + i % 2]);
    highest = fmaxf(warp_reduce<4>(highest, Max()) * scale, row.highest);
    row.shrink = fast_exp2(row.highest - highest);
    row.highest = highest;
    row.sum *= row.shrink;
    SFI_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i) {
      float& value = logits[i / 2][2 * kHalf + i % 2];
      value = fast_exp2(fmaf(value, scale, -highest));
      row.sum += value;
    }
  }

  const SplitAttention& p_;
  Row rows_[2];
  int least_position_;
};

}  // namespace sfi::cuda
