// The Selector's last steps, with a block for each list.
#include "kernels/cuda/radix_select.cuh"

namespace sfi::cuda {
namespace {

// The logarithm of a share of zero, kept finite. No candidate's score is this far below another's.
constexpr float kLeastStep = -1000;

struct FinishLaunch {
  FinishArgs args;
  float first_step, later_step, fade;  // the logarithms of follow, follow_decay and memory
  float* inherited;                    // [lists][budget]: by the token after each of the best
  RankedCandidate* lifted;             // [lists][budget]
  RankedCandidate* merged;             // [lists][3 * budget]
};

// The best candidates of a list, each with the tokens that follow it up to the next. Along such a
// stretch the ranks fall, so a search counts those that reach a threshold without listing them.
class Followers {
 public:
  __device__ explicit Followers(const FinishLaunch& p)
      : p_(p),
        best_(p.args.best.address() + int64_t{blockIdx.x} * p.args.budget),
        inherited_(p.inherited + int64_t{blockIdx.x} * p.args.budget),
        room_(shared_memory<KeepRoom>().reduce) {}

  // Writes the `budget` best of them all, in order of position.
  __device__ void keep(RankedCandidate* kept) const {
    inherit();
    const RankedCandidate least = find_least();
    for (int first = 0, done = 0; first < p_.args.budget; first += block_size()) {
      const int i = first + thread_index();
      const int count = i < p_.args.budget ? count_from(least, i) : 0;
      const Scanned<int> places = block_scan(count, 0, Add(), room_);
      const int skipped = count > 0 && own_rank(i) < least ? 1 : 0;
      for (int j = 0; j < count; ++j)
        kept[done + places.before + j] = j + skipped == 0 ? own_rank(i) : follower(i, j + skipped);
      done += places.total;
    }
  }

 private:
  // Scores fade at one rate, so the highest is a running maximum once that slope is taken out.
  __device__ void inherit() const {
    constexpr double kNothing = -1e300;
    double highest = kNothing;
    for (int first = 0; first < p_.args.budget; first += block_size()) {
      const int i = first + thread_index();
      const bool is_there = i < p_.args.budget;
      const double slope =
          is_there ? static_cast<double>(p_.later_step) * position_of(best_[i]) : 0;
      const double own = is_there ? fmax(score_of(best_[i]) - slope, kNothing) : kNothing;
      const Scanned<double> scanned = block_scan(own, kNothing, Max(), room_);
      if (is_there)
        inherited_[i] =
            static_cast<float>(fmax(fmax(highest, scanned.before), own) + slope + p_.first_step);
      highest = fmax(highest, scanned.total);
    }
    __syncthreads();  // each thread reads its neighbour's
  }

  // The token `distance` after candidate `i`.
  __device__ RankedCandidate follower(int i, int distance) const {
    return rank_candidate(fmaf(static_cast<float>(distance - 1), p_.later_step, inherited_[i]),
                          position_of(best_[i]) + distance);
  }

  __device__ RankedCandidate own_rank(int i) const {
    if (i == 0) return best_[0];
    return Max()(best_[i], follower(i - 1, position_of(best_[i]) - position_of(best_[i - 1])));
  }

  // Of candidate `i` and its followers.
  __device__ int count_from(RankedCandidate least, int i) const {
    const int32_t next = i + 1 < p_.args.budget ? position_of(best_[i + 1]) : p_.args.end_candidate;
    int low = 0;
    int high = follower(i, 1) < least ? 0 : Min()(next - position_of(best_[i]) - 1, p_.args.budget);
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (follower(i, middle) >= least) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low + int{own_rank(i) >= least};
  }

  // By bisection. No two ranks are equal, so some threshold leaves exactly the budget.
  __device__ RankedCandidate find_least() const {
    RankedCandidate low = UINT64_MAX;
    RankedCandidate high = 0;
    for (int i = thread_index(); i < p_.args.budget; i += block_size()) {
      low = Min()(low, best_[i]);
      high = Max()(high, Max()(best_[i], follower(i, 1)));
    }
    low = block_reduce(low, Min(), room_);
    high = block_reduce(high, Max(), room_);
    while (low < high) {
      const RankedCandidate middle = high - (high - low) / 2;
      int count = 0;
      for (int i = thread_index(); i < p_.args.budget; i += block_size())
        count = Min()(count + count_from(middle, i), p_.args.budget + 1);
      const int64_t total = block_reduce(int64_t{count}, Add(), room_);
      if (total == p_.args.budget) return middle;
      if (total > p_.args.budget) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  const FinishLaunch& p_;
  const RankedCandidate* best_;
  float* inherited_;
  ReduceRoom& room_;
};

// Three lists in order of position: the best with their followers, the last selection, and the
// nearest candidates. Each of the last two may be empty.
struct Sources {
  const FinishLaunch& p;
  const RankedCandidate *lifted, *remembered;

  __device__ int size(int source) const {
    const bool is_used = source == 0 || (source == 1 ? p.args.memory : p.args.recency) > 0;
    return is_used ? p.args.budget : 0;
  }

  __device__ RankedCandidate at(int source, int i) const {
    if (source == 0) return lifted[i];
    if (source == 1)
      return rank_candidate(score_of(remembered[i]) + p.fade, position_of(remembered[i]));
    const int back = p.args.budget - i;
    return rank_candidate(logf(p.args.recency / static_cast<float>(p.args.recent + back)),
                          p.args.end_candidate - back);
  }

  __device__ int num_before(int source, int32_t position) const {
    if (source < 2) return count_before(source == 0 ? lifted : remembered, size(source), position);
    return Min()(Max()(position - (p.args.end_candidate - p.args.budget), 0), size(source));
  }

  // Puts an entry in its place among all. Of entries for one position, all but the best are zeros.
  __device__ void merge(int source, int i, RankedCandidate* merged) const {
    RankedCandidate own = at(source, i);
    const int32_t position = position_of(own);
    int place = i;
    for (int other = 0; other < 3; ++other) {
      if (other == source) continue;
      const int before = num_before(other, position);
      const RankedCandidate rival = before < size(other) ? at(other, before) : 0;
      const bool meets = rival != 0 && position_of(rival) == position;
      place += before + int{meets && other < source};
      if (meets && (rival > own || (rival == own && other < source))) own = 0;
    }
    merged[place] = own;
  }
};

__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    finish_kernel(const __grid_constant__ FinishLaunch p) {
  const int64_t first = int64_t{blockIdx.x} * p.args.budget;
  RankedCandidate* selection = p.args.selection.address() + first;
  RankedCandidate* merged = p.merged + 3 * first;
  Followers(p).keep(p.lifted + first);
  __syncthreads();  // the followers are listed
  const Sources sources{p, p.lifted + first, selection};
  int count = 0;
  for (int source = 0; source < 3; count += sources.size(source++)) {
    for (int i = thread_index(); i < sources.size(source); i += block_size())
      sources.merge(source, i, merged);
  }
  __syncthreads();  // the lists are merged
  keep_best(
      count, [&](int i) { return merged[i]; }, p.args.budget, selection, shared_memory<KeepRoom>());
}

}  // namespace

void finish_selection(const Context& context, const FinishArgs& args) {
  const int64_t size = args.best.size();
  auto* lifted = context.scratch_for<RankedCandidate>(4 * size + ceil_div(size, 2));
  const auto step = [](float share) { return std::max(std::log(share), kLeastStep); };
  launch(context, finish_kernel, {args.num_lists()}, threads_to_keep(int64_t{3} * args.budget),
         sizeof(KeepRoom),
         {args, step(args.follow), step(args.follow_decay), step(args.memory),
          reinterpret_cast<float*>(lifted + 4 * size), lifted, lifted + size});
}

}  // namespace sfi::cuda
