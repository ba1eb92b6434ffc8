// The tables of a gather, with a block for each list.
#include "kernels/cuda/radix_select.cuh"

namespace sfi::cuda {
namespace {

struct PlaceLaunch {
  PlaceSupportArgs args;
  int32_t* lists;  // [lists][2][support]: whether each new token is held, and the free slots
};

struct PlaceRoom {
  ReduceRoom reduce;
  unsigned counts[1];  // one for each route
};

class Placement {
 public:
  __device__ explicit Placement(const PlaceLaunch& p)
      : args_(p.args),
        size_(args_.after.num_support),
        is_held_(p.lists + list() * 2 * size_),
        free_slots_(is_held_ + size_),
        sources_(args_.sources.address() + list() * args_.after.total()),
        room_(shared_memory<PlaceRoom>()) {}

  __device__ void run() {
    for (int i = thread_index(); i < size_; i += block_size()) is_held_[i] = 0;
    for (int route = thread_index(); route <= args_.num_ranks; route += block_size())
      room_.counts[route] = 0;
    __syncthreads();  // the marks and counts are clear
    find_free_slots();
    __syncthreads();  // the free slots are listed
    move_late_rows();
    __syncthreads();  // every row that is held is marked
    add_missing_rows();
    for (int i = thread_index(); i < args_.after.num_appended; i += block_size())
      set_source(size_ + i, RowSource::of_position(args_.after.length + i));
    __syncthreads();  // every source is counted
    for (int route = thread_index(); route <= args_.num_ranks; route += block_size())
      args_.counts.address()[route * args_.counts_stride + list()] =
          static_cast<int32_t>(room_.counts[route]);
  }

 private:
  __device__ static int64_t list() { return blockIdx.x; }

  // Marks the position as held, and returns true, if the new support has it.
  __device__ bool hold(int32_t position) const {
    int low = 0;
    for (int high = size_; low < high;) {
      const int middle = (low + high) / 2;
      if (args_.support_position(list(), middle) < position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (low == size_ || args_.support_position(list(), low) != position) return false;
    is_held_[low] = 1;
    return true;
  }

  __device__ void set_source(int slot, RowSource source) const {
    sources_[slot] = source;
    atomicAdd(&room_.counts[source.route(args_.pages, args_.num_ranks)], 1U);
  }

  __device__ void find_free_slots() const {
    for (int first = 0, num_free = 0; first < size_; first += block_size()) {
      const int slot = first + thread_index();
      bool is_free = slot < size_;
      if (is_free) sources_[slot] = RowSource::none();
      if (is_free && slot < args_.before.total()) {
        const int32_t position = args_.old_position(list(), slot);
        args_.positions_of(list())[slot] = position;
        is_free = !hold(position);
      }
      const int place = take_places(int{is_free}, num_free, room_.reduce);
      if (is_free) free_slots_[place] = slot;
    }
  }

  // The whole block calls this. Each thread that `has_row` takes the next free slot for it.
  __device__ void fill_slots(bool has_row, int32_t position, RowSource source) {
    const int place = take_places(int{has_row}, num_filled_, room_.reduce);
    if (!has_row) return;
    args_.positions_of(list())[free_slots_[place]] = position;
    set_source(free_slots_[place], source);
  }

  __device__ void move_late_rows() {
    for (int first = size_; first < args_.before.total(); first += block_size()) {
      const int slot = first + thread_index();
      const int32_t position = slot < args_.before.total() ? args_.old_position(list(), slot) : -1;
      fill_slots(hold(position), position, RowSource::of_slot(slot));
    }
  }

  __device__ void add_missing_rows() {
    for (int first = 0; first < size_; first += block_size()) {
      const int i = first + thread_index();
      const bool is_missing = i < size_ && is_held_[i] == 0;
      const int32_t position = is_missing ? args_.support_position(list(), i) : 0;
      fill_slots(is_missing, position, RowSource::of_position(position));
    }
  }

  const PlaceSupportArgs& args_;
  const int size_;
  int32_t* is_held_;
  int32_t* free_slots_;
  RowSource* sources_;
  PlaceRoom& room_;
  int num_filled_ = 0;
};

__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    place_support_kernel(const __grid_constant__ PlaceLaunch p) {
  Placement(p).run();
}

// The grid is [lists][routes].
__global__ void __launch_bounds__(kMaxKeepThreads, 2)
    list_moves_kernel(const __grid_constant__ ListMovesArgs args) {
  const auto list = static_cast<int32_t>(blockIdx.x);
  const auto route = static_cast<int>(blockIdx.y);
  const int num_slots = args.num_slots();
  for (int first = 0, count = 0; first < num_slots; first += block_size()) {
    const int slot = first + thread_index();
    const bool is_own = slot < num_slots &&
                        args.source(list, slot).route(args.offsets.pages, args.num_ranks) == route;
    const int place = take_places(int{is_own}, count, shared_memory<ReduceRoom>());
    if (is_own) args.write(list, slot, route, place);
  }
}

__global__ void locate_rows_kernel(const __grid_constant__ LocateRowsArgs args) {
  if (global_index() < args.names.size()) args.write(global_index());
}

}  // namespace

void place_support(const Context& context, const PlaceSupportArgs& args) {
  const int64_t size = args.after.num_support;
  launch(context, place_support_kernel, {args.num_lists}, threads_to_keep(2 * size),
         sizeof(PlaceRoom) + args.num_ranks * sizeof(unsigned),
         {args, context.scratch_for<int32_t>(2 * size * args.num_lists)});
}

void list_moves(const Context& context, const ListMovesArgs& args) {
  launch(context, list_moves_kernel, {args.num_lists, args.num_ranks + 1},
         threads_to_keep(int64_t{2} * args.num_slots()), sizeof(ReduceRoom), args);
}

void locate_rows(const Context& context, const LocateRowsArgs& args) {
  constexpr int64_t kThreads = 256;
  launch(context, locate_rows_kernel, {ceil_div(args.names.size(), kThreads)}, kThreads, 0, args);
}

}  // namespace sfi::cuda
