// Choosing the tokens that a fast step recalls.
//
// A block scans a run of pages, a warp to a page, by tables in shared memory. Four sign bits
// choose one of 16 words, which has a byte for each of four query heads: the sum of the sizes of
// those of the four weights whose sign the key shares. That is at most 60, so that four words add
// up with no carry.
//
// The scan also grades the best guess of each few tokens, a "cell". A histogram of those grades
// gives a bar that enough guesses reach and few more, so that the exact choice has little to read.
#include "kernels/cuda/radix_select.cuh"

namespace sfi::cuda {
namespace {

constexpr int kRunPages = ChooseRecalledArgs::kRunPages;
constexpr int kRunTokens = kRunPages * kPageTokens;
constexpr int kLaneTokens = kPageTokens / kWarpSize;
constexpr int kWordHeads = 4;
constexpr int kScanThreads = kWordHeads * kWarpSize;
constexpr int kWarpPages = kRunPages / kWordHeads;
constexpr int kCellTokens = 2 * kLaneTokens;
constexpr int kChooseThreads = 1024;
constexpr int kGrades = 2 * kChooseThreads;

// It rises with the guess, by steps of a 32nd of a nat over the range in which guesses matter.
__device__ int grade_of(float guess) {
  return static_cast<int>(fminf(fmaxf(fmaf(guess, 32, 32 * 48), 0), kGrades - 1));
}

// A task's part of the scratch memory.
struct Lists {
  RankedCandidate* finalists;  // [tokens]
  float* guesses;              // [tokens]
  int* good_cells;             // [cells]
  uint16_t* grades;            // [cells]
};

// The rows' runs lie in order, with at most one unused after each row.
struct ChooseLaunch {
  ChooseRecalledArgs args;
  Lists all;

  constexpr int64_t num_runs() const {
    return args.layer.total_pages / kRunPages + args.layer.rows.size();
  }
  __device__ int first_run(int row) const {
    return args.layer.rows.address()[row].pages_before / kRunPages + row;
  }
  __device__ int row_of(int run) const {
    int low = 0;
    for (auto high = static_cast<int>(args.layer.rows.size()) - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_run(middle) <= run) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // These two are of the KV head that `blockIdx.y` names.
  __device__ int64_t task(int row) const {
    return int64_t{row} * args.layer.heads.num_kv_heads + blockIdx.y;
  }
  __device__ Lists lists_from(int run) const {
    const int64_t first = (blockIdx.y * num_runs() + run) * kRunTokens;
    return {all.finalists + first, all.guesses + first, all.good_cells + first / kCellTokens,
            all.grades + first / kCellTokens};
  }
};

template <int kDim>
struct ScanRoom {
  float4 queries[kWordHeads][kDim / 4];
  uint8_t tables[kDim / 4][17][kWordHeads];  // padded, so that lanes write to different banks
  float factors[kWordHeads], offsets[kWordHeads];
  unsigned in_support[kRunTokens / 32];
};

__device__ float4 widened(const Bf16* four) {
  const uint2 pairs = *reinterpret_cast<const uint2*>(four);
  return {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
}

template <int kDim>
class RunScan {
 public:
  __device__ RunScan(const ChooseRecalledArgs& args, int64_t task, int first_page)
      : args_(args),
        task_(task),
        first_page_(first_page),
        num_pages_(args.layer.row_of(task).num_pages - first_page) {}

  // The sketch and the support were written before the step began, so they are read at once. A warp
  // whose page is past the end repeats the last, and drops its guesses.
  __device__ void run(const Lists& lists) const {
    const Bf16* sketches[kWarpPages];
    float best[kWarpPages][kLaneTokens];
    SFI_UNROLL
    for (int i = 0; i < kWarpPages; ++i) {
      sketches[i] = args_.layer.sketch(task_, first_page_ + Min()(page_of(i), num_pages_ - 1));
      if (lane_index() == 0)
        prefetch_to_l2(sketches[i], SketchLayout{kDim}.key_spreads() * sizeof(Bf16));
      SFI_UNROLL
      for (float& guess : best[i]) guess = kMinusInfinity;
    }
    mark_support();
    float4 spreads[kQuads];
    SFI_UNROLL
    for (int i = 0; i < kQuads; ++i)
      spreads[i] = has_channels() ? widened(args_.spreads_of(task_, first_page_) + 4 * quad_of(i))
                                  : float4{};
    wait_for_earlier_kernels();
    SFI_NO_UNROLL
    for (int first = 0; first < group_size_; first += kWordHeads) {
      __syncthreads();  // the last heads' tables are free
      make_tables(first, spreads);
      __syncthreads();  // the tables are made
      SFI_UNROLL
      for (int i = 0; i < kWarpPages; ++i) add_entries(sketches[i], best[i]);
    }
    SFI_UNROLL
    for (int i = 0; i < kWarpPages; ++i) write_guesses(page_of(i), best[i], lists);
  }

 private:
  static constexpr int kQuads = (kDim / 4 + kWarpSize - 1) / kWarpSize;  // of channels, for a lane

  __device__ static int quad_of(int i) { return i * kWarpSize + lane_index(); }
  __device__ static int page_of(int i) { return warp_index() * kWarpPages + i; }
  __device__ static bool has_channels() { return lane_index() < kDim / 4; }
  __device__ static ScanRoom<kDim>& room() { return shared_memory<ScanRoom<kDim>>(); }

  __device__ void mark_support() const {
    if (thread_index() < kRunTokens / 32) room().in_support[thread_index()] = 0;
    __syncthreads();
    const int32_t* support = args_.layer.support(task_);
    for_each_item(
        args_.layer.row_of(task_).num_support,
        [&](int slot) { return static_cast<unsigned>(support[slot] - first_page_ * kPageTokens); },
        [&](int /*slot*/, unsigned at) {
          if (at < kRunTokens) atomicOr(&room().in_support[at / 32], 1U << at % 32);
        });
  }

  // A warp takes a head, and a lane four channels at a time. Heads past the group's end repeat its
  // last.
  __device__ void make_tables(int first_head, const float4 (&spreads)[kQuads]) const {
    const int byte = warp_index();
    const int head = Min()(first_head + byte, group_size_ - 1);
    const float lse = lse_[head];
    const auto* query = reinterpret_cast<const float4*>(queries_ + head * kDim);
    float4 weights[kQuads];
    float largest = SketchLayout::kLeastScale;
    SFI_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const float4 q = has_channels() ? query[quad_of(i)] : float4{};
      if (has_channels()) room().queries[byte][quad_of(i)] = q;
      const float4& w = weights[i] = {q.x * spreads[i].x, q.y * spreads[i].y, q.z * spreads[i].z,
                                      q.w * spreads[i].w};
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(w.x), fabsf(w.y)), fmaxf(fabsf(w.z), fabsf(w.w))));
    }
    largest = warp_reduce(largest, Max());
    int sizes = 0;
    SFI_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      if (has_channels())
        sizes += fill_table(quad_of(i), weights[i], ChooseRecalledArgs::kMostWeight / largest);
    }
    sizes = warp_reduce(sizes, Add());
    if (lane_index() != 0) return;
    const float unit = args_.scale * largest / ChooseRecalledArgs::kMostWeight;
    room().factors[byte] = 2 * unit;
    room().offsets[byte] = -static_cast<float>(sizes) * unit - lse;
  }

  // Returns the sum of the four weights' sizes, once they are whole numbers.
  __device__ static int fill_table(int quad, const float4& four, float factor) {
    const float weights[] = {four.x, four.y, four.z, four.w};
    int above[4], below[4];
    int sizes = 0;
    SFI_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float whole = rintf(weights[i] * factor);
      above[i] = static_cast<int>(fmaxf(whole, 0));
      below[i] = static_cast<int>(fmaxf(-whole, 0));
      sizes += above[i] + below[i];
    }
    SFI_UNROLL
    for (int entry = 0; entry < 16; ++entry) {
      int sum = 0;
      SFI_UNROLL
      for (int i = 0; i < 4; ++i) sum += (entry >> i & 1) != 0 ? above[i] : below[i];
      room().tables[quad][entry][warp_index()] = static_cast<uint8_t>(sum);
    }
    return sizes;
  }

  // The lanes whose tokens share a mean divide its channels.
  __device__ static void multiply_means(const Bf16* sketch, float (&products)[kWordHeads]) {
    constexpr int kLanes = kBlockTokens / kLaneTokens;
    const Bf16* means = sketch + SketchLayout{kDim}.means(lane_index() * kLaneTokens, false);
    SFI_NO_UNROLL
    for (int step = 0; step < kDim / 4 / kLanes; ++step) {
      const int quad = step * kLanes + lane_index() % kLanes;
      const float4 m = widened(means + 4 * quad);
      SFI_UNROLL
      for (int byte = 0; byte < kWordHeads; ++byte) {
        const float4 q = room().queries[byte][quad];
        products[byte] += q.x * m.x + q.y * m.y + q.z * m.z + q.w * m.w;
      }
    }
    SFI_UNROLL
    for (float& product : products) product = warp_reduce<kLanes>(product, Add());
  }

  // The two entries that one token's byte of `signs` chooses.
  __device__ static uint32_t look_up(int line, uint32_t signs, unsigned token) {
    constexpr uint32_t kOffsets = 0x3C3C3C3CU;
    const auto entry = [&](int half, uint32_t offsets) {
      return *reinterpret_cast<const uint32_t*>(room().tables[2 * line + half][0] +
                                                __byte_perm(offsets, 0, 0x4440U | token));
    };
    return entry(0, signs << 2 & kOffsets) + entry(1, signs >> 2 & kOffsets);
  }

  __device__ void add_entries(const Bf16* sketch, float (&best)[kLaneTokens]) const {
    // The odd heads' sums are kept in 16 bits each. The even ones' are what is left of the whole.
    uint32_t whole[kLaneTokens] = {}, odd[kLaneTokens] = {};
    const uint2* signs = reinterpret_cast<const uint2*>(sketch) + lane_index();
    // Each turn loads the lines of the turn after the next.
    const auto load = [&](int line) { return signs[Min()(line, kDim / 8 - 1) * kWarpSize]; };
    uint2 lines[] = {load(0), load(1), load(2), load(3)};
    float of_means[kWordHeads] = {};
    multiply_means(sketch, of_means);
    SFI_NO_UNROLL
    for (int line = 0; line < kDim / 8; line += 2) {
      const uint2 first = lines[0], second = lines[1];
      lines[0] = lines[2];
      lines[1] = lines[3];
      lines[2] = load(line + 4);
      lines[3] = load(line + 5);
      SFI_UNROLL
      for (unsigned token = 0; token < kLaneTokens; ++token) {
        const uint32_t word = look_up(line, token < 4 ? first.x : first.y, token % 4) +
                              look_up(line + 1, token < 4 ? second.x : second.y, token % 4);
        whole[token] += word;
        odd[token] += __byte_perm(word, 0, 0x4341U);
      }
    }
    SFI_UNROLL
    for (int token = 0; token < kLaneTokens; ++token) {
      SFI_UNROLL
      for (int byte = 0; byte < kWordHeads; ++byte) {
        const uint32_t pair = byte % 2 == 0 ? whole[token] - (odd[token] << 8) : odd[token];
        const auto sum = static_cast<float>(pair >> (byte / 2 * 16) & 0xFFFFU);
        const float offset = args_.scale * of_means[byte] + room().offsets[byte];
        best[token] = fmaxf(best[token], sum * room().factors[byte] + offset);
      }
    }
  }

  __device__ void write_guesses(int page, float (&best)[kLaneTokens], const Lists& lists) const {
    const int octet = page * kWarpSize + lane_index();
    const unsigned skipped =
        page < num_pages_ ? reinterpret_cast<const uint8_t*>(room().in_support)[octet] : 0xFFU;
    float highest = kMinusInfinity;
    SFI_UNROLL
    for (int token = 0; token < kLaneTokens; ++token) {
      if ((skipped >> token & 1) != 0) best[token] = kMinusInfinity;
      highest = fmaxf(highest, best[token]);
    }
    auto* own = reinterpret_cast<float4*>(lists.guesses + octet * kLaneTokens);
    own[0] = {best[0], best[1], best[2], best[3]};
    own[1] = {best[4], best[5], best[6], best[7]};
    highest = warp_reduce<2>(highest, Max());
    if (octet % 2 == 0) lists.grades[octet / 2] = static_cast<uint16_t>(grade_of(highest));
  }

  const ChooseRecalledArgs& args_;
  const int64_t task_;
  const int first_page_;
  const int num_pages_;  // from there to the row's end
  const float* queries_ = args_.queries_of(task_);
  const float* lse_ = args_.lse_of(task_);
  const int group_size_ = args_.layer.heads.group_size();
};

// The grid is [runs][KV heads].
template <int kDim>
__global__ void __launch_bounds__(kScanThreads, 4)
    scan_kernel(const __grid_constant__ ChooseLaunch p) {
  let_next_kernel_start();
  const auto run = static_cast<int>(blockIdx.x);
  const int row = p.row_of(run);
  const int first_page = (run - p.first_run(row)) * kRunPages;
  const RecallRow& own = p.args.layer.rows.address()[row];
  if (own.count > 0 && first_page < own.num_pages)
    RunScan<kDim>(p.args, p.task(row), first_page).run(p.lists_from(run));
  wait_for_earlier_kernels();
}

struct ChooseRoom {
  unsigned cells_by_grade[kGrades];
  KeepRoom keep;
  int bar;
};

// Each stage keeps the order of position.
class Chooser {
 public:
  __device__ Chooser(const Lists& lists, const RecallRow& row)
      : lists_(lists), num_cells_(row.num_pages * (kPageTokens / kCellTokens)), count_(row.count) {}

  __device__ void run(RankedCandidate* chosen) const {
    for (int grade = thread_index(); grade < kGrades; grade += kChooseThreads)
      room().cells_by_grade[grade] = 0;
    if (thread_index() == 0) room().bar = 0;
    __syncthreads();
    wait_for_earlier_kernels();
    const int bar = find_bar();
    const int num_good = list_good_cells(bar);
    __syncthreads();  // the cells are listed
    const int num_finalists = list_finalists(bar, num_good);
    __syncthreads();  // the finalists are listed
    keep_best(
        num_finalists, [&](int i) { return lists_.finalists[i]; }, count_, chosen, room().keep);
  }

 private:
  static constexpr int kThreadCells = 8;

  struct alignas(16) Grades {
    uint16_t values[kThreadCells];
  };
  struct alignas(16) Guesses {
    float values[kCellTokens];
  };

  __device__ static ChooseRoom& room() { return shared_memory<ChooseRoom>(); }
  __device__ Grades grades_from(int cell) const {
    return *reinterpret_cast<const Grades*>(lists_.grades + cell);
  }

  // The highest grade that `count_` cells reach, or else 0.
  __device__ int find_bar() const {
    for (int cell = thread_index() * kThreadCells; cell < num_cells_;
         cell += kChooseThreads * kThreadCells) {
      const Grades grades = grades_from(cell);
      SFI_UNROLL
      for (const uint16_t grade : grades.values) atomicAdd(&room().cells_by_grade[grade], 1U);
    }
    __syncthreads();
    const int top = kGrades - 1 - 2 * thread_index();
    const auto upper = static_cast<int>(room().cells_by_grade[top]);
    const int both = upper + static_cast<int>(room().cells_by_grade[top - 1]);
    const int above = block_scan(both, 0, Add(), room().keep.reduce).before;
    if (above < count_ && above + both >= count_)
      room().bar = above + upper >= count_ ? top : top - 1;
    __syncthreads();
    return room().bar;
  }

  __device__ int list_good_cells(int bar) const {
    int total = 0;
    for (int first = 0; first < num_cells_; first += kChooseThreads * kThreadCells) {
      const int cell = first + thread_index() * kThreadCells;
      const Grades grades = grades_from(Min()(cell, num_cells_ - kThreadCells));
      unsigned good = 0;
      SFI_UNROLL
      for (int i = 0; i < kThreadCells; ++i)
        good |= unsigned{cell < num_cells_ && grades.values[i] >= bar} << i;
      int place = take_places(__popc(good), total, room().keep.reduce);
      SFI_UNROLL
      for (int i = 0; i < kThreadCells; ++i) {
        if ((good >> i & 1) != 0) lists_.good_cells[place++] = cell + i;
      }
    }
    return total;
  }

  __device__ int list_finalists(int bar, int num_good) const {
    int total = 0;
    for (int first = 0; first < num_good; first += kChooseThreads) {
      const bool has_cell = first + thread_index() < num_good;
      const int position = has_cell ? lists_.good_cells[first + thread_index()] * kCellTokens : 0;
      const Guesses guesses = *reinterpret_cast<const Guesses*>(lists_.guesses + position);
      unsigned good = 0;
      SFI_UNROLL
      for (int i = 0; i < kCellTokens; ++i)
        good |= unsigned{has_cell && grade_of(guesses.values[i]) >= bar} << i;
      int place = take_places(__popc(good), total, room().keep.reduce);
      SFI_UNROLL
      for (int i = 0; i < kCellTokens; ++i) {
        if ((good >> i & 1) != 0)
          lists_.finalists[place++] = rank_candidate(guesses.values[i], position + i);
      }
    }
    return total;
  }

  const Lists lists_;
  const int num_cells_, count_;
};

// The grid is [rows][KV heads].
__global__ void __launch_bounds__(kChooseThreads, 1)
    choose_kernel(const __grid_constant__ ChooseLaunch p) {
  let_next_kernel_start();
  const auto row = static_cast<int>(blockIdx.x);
  const RecallRow& own = p.args.layer.rows.address()[row];
  if (own.count > 0)
    Chooser(p.lists_from(p.first_run(row)), own).run(p.args.layer.chosen_of(p.task(row)));
  wait_for_earlier_kernels();
}

}  // namespace

void choose_recalled(const Context& context, const ChooseRecalledArgs& args) {
  const RecallLayer& layer = args.layer;
  const int64_t num_heads = layer.heads.num_kv_heads;
  ChooseLaunch p{args};
  const int64_t num_tokens = num_heads * p.num_runs() * kRunTokens;
  const int64_t num_cells = num_tokens / kCellTokens;
  p.all.finalists = context.scratch_for<RankedCandidate>(num_tokens + num_tokens / 2 + num_cells);
  p.all.guesses = reinterpret_cast<float*>(p.all.finalists + num_tokens);
  p.all.good_cells = reinterpret_cast<int*>(p.all.guesses + num_tokens);
  p.all.grades = reinterpret_cast<uint16_t*>(p.all.good_cells + num_cells);
  with_head_size(layer.heads.head_dim, [&](auto size) {
    constexpr int kDim = decltype(size)::value;
    launch_early(context, scan_kernel<kDim>, {p.num_runs(), num_heads}, kScanThreads,
                 sizeof(ScanRoom<kDim>), p);
  });
  launch_early(context, choose_kernel, {layer.rows.size(), num_heads}, kChooseThreads,
               sizeof(ChooseRoom), p);
}

}  // namespace sfi::cuda
