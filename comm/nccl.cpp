// The ring, direct messages and a group's reductions between GPUs. It is part of the CUDA back
// end's library.
#include <nccl.h>

#include <future>
#include <thread>

#include "comm/nccl_loader.h"
#include "comm/wire.h"
#include "kernels/cuda/cuda_device.h"

namespace sfi {
namespace {

// A link that cannot work often stalls without an error. A transfer may also be waiting for a
// peer's share of one step, so it gets this many times --peer-timeout.
constexpr double kStallTimeouts = 5;

using NcclCommunicator = cuda::Handle<ncclComm_t, ncclCommAbort>;

struct NcclError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check_nccl(ncclResult_t result) {
  if (result != ncclSuccess)
    throw NcclError(
        fmt::format("failed: {} ({})", ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

struct Seat {
  int gpu;
  ncclUniqueId id;
  int rank, size;
};

// NCCL makes each connection at its first use, so `try_out` uses them with `bytes` of memory.
NcclCommunicator join(const Seat& seat, size_t bytes,
                      const std::function<void(ncclComm_t, std::byte*, cudaStream_t)>& try_out) {
  cuda::check(cudaSetDevice(seat.gpu), "open the GPU");
  ncclComm_t made = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  check_nccl(ncclCommInitRankConfig(&made, seat.size, seat.id, seat.rank, &config));
  NcclCommunicator communicator(made);
  const cuda::Stream stream = cuda::make_stream();
  void* address = nullptr;
  cuda::check(cudaMalloc(&address, bytes), "connect to the other GPUs");
  try_out(made, static_cast<std::byte*>(address), stream.get());
  cuda::check(cudaStreamSynchronize(stream.get()), "connect to the other GPUs");
  cudaFree(address);
  return communicator;
}

NcclCommunicator join_all(const Seat& seat) {
  return join(seat, seat.size, [&](ncclComm_t made, std::byte* bytes, cudaStream_t stream) {
    check_nccl(ncclGroupStart());
    for (int peer = 0; peer < seat.size; ++peer) {
      if (peer == seat.rank) continue;
      check_nccl(ncclSend(bytes + seat.rank, 1, ncclUint8, peer, made, stream));
      check_nccl(ncclRecv(bytes + peer, 1, ncclUint8, peer, made, stream));
    }
    check_nccl(ncclGroupEnd());
  });
}

// Small and large reductions use different algorithms, each with its own connections.
NcclCommunicator join_group(const Seat& seat) {
  static constexpr size_t kLarge = 4 * kMiB;
  return join(seat, kLarge, [&](ncclComm_t made, std::byte* bytes, cudaStream_t stream) {
    for (const size_t count : {size_t{1}, kLarge / sizeof(float)})
      check_nccl(ncclAllReduce(bytes, bytes, count, ncclFloat32, ncclAvg, made, stream));
    check_nccl(ncclAllGather(bytes + seat.rank, bytes, 1, ncclUint8, made, stream));
  });
}

// The communicators are of the blocking kind, since the other starts a thread for every group of
// calls. Their calls wait for a peer only while they connect, so that is done once, on a thread
// that can be left behind. Transfers run on a stream of their own, tied by events to the one that
// the device is using. A group's operations run on the device's stream, where a graph can record
// them. So the two communicators never run at once, which NCCL does not allow.
class NcclTensors : public TensorTransport, public GroupTransport {
 public:
  explicit NcclTensors(const NcclSetup& setup)
      : device_(dynamic_cast<cuda::CudaDevice&>(setup.device)),
        control_(setup.control),
        member_(static_cast<int>(std::ranges::find(setup.group, control_.rank()) -
                                 setup.group.begin())),
        group_size_(static_cast<int>(setup.group.size())) {
    if (control_.size() > 1) communicator_ = connect(join_all, 0, control_.rank(), control_.size());
    if (group_size_ > 1) group_ = connect(join_group, setup.group.front(), member_, group_size_);
    device_.set_watch([this](Seconds waited) { watch(waited); });
  }

  ~NcclTensors() override {
    try {
      device_.synchronize();
    } catch (const std::exception& error) {
      control_.fail(error.what());
    }
    device_.drop_recordings();  // a communicator waits for the graphs that use it
    // These end any transfer that still waits for a peer.
    group_.reset();
    communicator_.reset();
    device_.set_watch(nullptr);
  }

  void pass(Neighbours ranks, ConstDeviceBytes to_next, DeviceBytes from_previous) override {
    as_one_call([&] {
      send(to_next, ranks.next);
      receive(from_previous, ranks.previous);
    });
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    as_one_call([&] {
      for (const auto& [peer, bytes] : sends) send(bytes, peer);
      for (const auto& [peer, bytes] : receives) receive(bytes, peer);
    });
  }

  GroupTransport* within_group() override { return group_ ? this : nullptr; }

  void average(DeviceSpan<float> values) override {
    check(ncclAllReduce(values.address(), values.address(), values.size(), ncclFloat32, ncclAvg,
                        group_.get(), device_.stream()));
  }

  void all_gather(DeviceBytes blocks) override {
    const int64_t each = blocks.size() / group_size_;
    check(ncclAllGather(blocks.address() + each * member_, blocks.address(), each, ncclUint8,
                        group_.get(), device_.stream()));
  }

 private:
  // `founder` is the job's rank that makes the communicator's id.
  NcclCommunicator connect(NcclCommunicator (*join_others)(const Seat&), int founder, int rank,
                           int size) {
    Seat seat{.rank = rank, .size = size};
    if (control_.rank() == founder) check(ncclGetUniqueId(&seat.id));
    seat.id = wire::all_gather(control_, seat.id)[founder];
    cuda::check(cudaGetDevice(&seat.gpu), "name the GPU");
    std::packaged_task task(join_others);
    std::future<NcclCommunicator> connected = task.get_future();
    std::thread thread(std::move(task), seat);
    try {
      last_call_ = Clock::now();
      control_.wait_until([&] {
        if (Clock::now() - last_call_ > longest_stall()) fail_as_stalled();
        return connected.wait_for(Seconds(0)) == std::future_status::ready;
      });
    } catch (...) {
      thread.detach();
      throw;
    }
    thread.join();
    try {
      return connected.get();
    } catch (const std::runtime_error& error) {
      fail(error.what());
    }
  }

  Seconds longest_stall() const { return kStallTimeouts * control_.peer_timeout(); }

  // A thread that polls its GPU uses processor time, so the watchdog takes it for a working one.
  void watch(Seconds waited) const {
    control_.check();
    if (communicator_) check_state();
    if (waited <= longest_stall()) return;
    control_.fail(fmt::format(
        "the GPU of {} has not finished its work in {:g} s ({:g} times --peer-timeout): look for "
        "an Xid error in {}; if it is only slow, raise --peer-timeout",
        name_rank(control_.hosts(), control_.rank()), longest_stall().count(), kStallTimeouts,
        group_ ? "the kernel logs of its group, whose GPUs wait for each other"
               : "that host's kernel log"));
    control_.check();
  }

  // Other ranks may be waiting inside NCCL, and only this tells them.
  [[noreturn]] void fail(const std::string& what) const {
    control_.fail(fmt::format(
        "on {}, NCCL {}. NCCL_DEBUG=INFO shows why; NCCL_SOCKET_IFNAME picks the interface "
        "that the hosts share, and NCCL_P2P_DISABLE=1 avoids a broken link between GPUs",
        name_rank(control_.hosts(), control_.rank()), what));
    control_.check();
    throw Bug("a failed job passed its check");
  }

  [[noreturn]] void fail_as_stalled() const {
    fail(fmt::format("has stalled for {:g} s ({:g} times --peer-timeout)", longest_stall().count(),
                     kStallTimeouts));
  }

  void check(ncclResult_t result) const {
    try {
      check_nccl(result);
    } catch (const NcclError& error) {
      fail(error.what());
    }
  }

  // Throws if NCCL's own threads have met an error, or a transfer has not finished in time.
  void check_state() const {
    for (ncclComm_t communicator : {communicator_.get(), group_.get()}) {
      ncclResult_t found = ncclSuccess;
      if (communicator != nullptr) check(ncclCommGetAsyncError(communicator, &found));
      check(found);
    }
    if (Clock::now() - last_call_ > longest_stall() &&
        cudaStreamQuery(stream_.get()) == cudaErrorNotReady)
      fail_as_stalled();
  }

  void send(ConstDeviceBytes bytes, int peer) {
    if (!bytes.empty())
      check(ncclSend(bytes.address(), bytes.size(), ncclUint8, peer, communicator_.get(),
                     stream_.get()));
  }

  void receive(DeviceBytes bytes, int peer) {
    if (!bytes.empty())
      check(ncclRecv(bytes.address(), bytes.size(), ncclUint8, peer, communicator_.get(),
                     stream_.get()));
  }

  // Sends and receives advance together only inside a group.
  void as_one_call(const std::function<void()>& post) {
    control_.check();
    cuda::order_after(stream_.get(), device_.stream(), inputs_ready_);
    last_call_ = Clock::now();
    check(ncclGroupStart());
    post();
    check(ncclGroupEnd());
    cuda::order_after(device_.stream(), stream_.get(), transfers_done_);
  }

  cuda::CudaDevice& device_;
  ControlChannel& control_;
  const int member_, group_size_;
  Clock::time_point last_call_ = Clock::now();
  cuda::Stream stream_ = cuda::make_stream(true);
  cuda::Event inputs_ready_ = cuda::make_event();
  cuda::Event transfers_done_ = cuda::make_event();
  NcclCommunicator communicator_, group_;
};

}  // namespace
}  // namespace sfi

extern "C" sfi::TensorTransport* sfi_cuda_open_nccl(const sfi::NcclSetup& setup) {
  return new sfi::NcclTensors(setup);
}
