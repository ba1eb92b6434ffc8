// The ring and direct messages between GPUs. It is part of the CUDA back end's library.
#include <nccl.h>

#include <future>
#include <thread>

#include "comm/nccl_loader.h"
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

// NCCL connects two ranks at their first message, so every pair exchanges one here.
NcclCommunicator connect_to_all(int gpu, const ncclUniqueId& id, int rank, int size) {
  cuda::check(cudaSetDevice(gpu), "open the GPU");
  ncclComm_t made = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  check_nccl(ncclCommInitRankConfig(&made, size, id, rank, &config));
  NcclCommunicator communicator(made);
  const cuda::Stream stream = cuda::make_stream();
  void* address = nullptr;
  cuda::check(cudaMalloc(&address, size), "connect to the other GPUs");
  auto* bytes = static_cast<std::byte*>(address);
  check_nccl(ncclGroupStart());
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    check_nccl(ncclSend(bytes + rank, 1, ncclUint8, peer, made, stream.get()));
    check_nccl(ncclRecv(bytes + peer, 1, ncclUint8, peer, made, stream.get()));
  }
  check_nccl(ncclGroupEnd());
  cuda::check(cudaStreamSynchronize(stream.get()), "connect to the other GPUs");
  cudaFree(address);
  return communicator;
}

// The communicator is of the blocking kind, since the other starts a thread for every group. Its
// calls wait for a peer only while they connect, so that is done once, on a thread that can be left
// behind. Transfers run on a stream of their own, tied by events to the one that the device is
// using.
class NcclTensors : public TensorTransport {
 public:
  explicit NcclTensors(const NcclSetup& setup)
      : device_(dynamic_cast<cuda::CudaDevice&>(setup.device)), control_(setup.control) {
    if (control_.size() > 1) connect(setup);
    device_.set_watch([this](Seconds waited) { watch(waited); });
  }

  ~NcclTensors() override {
    try {
      device_.synchronize();
    } catch (const std::exception& error) {
      control_.fail(error.what());
    }
    communicator_.reset();  // ends any transfer that still waits for a peer
    device_.set_watch(nullptr);
  }

  void pass(ConstDeviceBytes to_next, DeviceBytes from_previous) override {
    const int size = control_.size();
    in_group([&] {
      send(to_next, (control_.rank() + 1) % size);
      receive(from_previous, (control_.rank() + size - 1) % size);
    });
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    in_group([&] {
      for (const auto& [peer, bytes] : sends) send(bytes, peer);
      for (const auto& [peer, bytes] : receives) receive(bytes, peer);
    });
  }

 private:
  void connect(const NcclSetup& setup) {
    ncclUniqueId id{};
    if (control_.rank() == 0) check(ncclGetUniqueId(&id));
    setup.broadcast(std::as_writable_bytes(std::span(&id, 1)));
    int gpu = 0;
    cuda::check(cudaGetDevice(&gpu), "name the GPU");
    std::packaged_task task(connect_to_all);
    std::future<NcclCommunicator> connected = task.get_future();
    std::thread thread(std::move(task), gpu, id, control_.rank(), control_.size());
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
      communicator_ = connected.get();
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
        "an Xid error in that host's kernel log; if it is only slow, raise --peer-timeout",
        name_rank(control_.hosts(), control_.rank()), longest_stall().count(), kStallTimeouts));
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
    ncclResult_t found = ncclSuccess;
    check(ncclCommGetAsyncError(communicator_.get(), &found));
    check(found);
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
  void in_group(const std::function<void()>& post) {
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
  Clock::time_point last_call_ = Clock::now();
  cuda::Stream stream_ = cuda::make_stream(true);
  cuda::Event inputs_ready_ = cuda::make_event();
  cuda::Event transfers_done_ = cuda::make_event();
  NcclCommunicator communicator_;
};

}  // namespace
}  // namespace sfi

extern "C" sfi::TensorTransport* sfi_cuda_open_nccl(const sfi::NcclSetup& setup) {
  return new sfi::NcclTensors(setup);
}
