#include "kernels/cuda/cuda_device.h"

#include <nvtx3/nvToolsExt.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "common/parallel.h"
#include "kernels/gpu_limits.h"

namespace sfi::cuda {
namespace {

constexpr size_t kStagingBytes = 32 * kMiB;
constexpr size_t kSharedBytesForWideHeads = 161 * kKiB;
constexpr int64_t kLargestPowerBucket = 16;

}  // namespace

CudaDevice::CudaDevice(const cudaDeviceProp& properties)
    : description_(fmt::format("{}, sm_{}{}, {}", properties.name, properties.major,
                               properties.minor,
                               format_bytes(static_cast<int64_t>(properties.totalGlobalMem)))),
      num_multiprocessors_(properties.multiProcessorCount),
      total_bytes_(static_cast<int64_t>(properties.totalGlobalMem)),
      shared_bytes_(properties.sharedMemPerBlockOptin),
      is_hopper_(properties.major == 9 && properties.minor == 0),
      blas_(*this, stream()) {
  void* staging = nullptr;
  check(cudaMallocHost(&staging, kStagingBytes), "pin host memory");
  staging_.reset(static_cast<std::byte*>(staging));
  for (Event& event : after_aside_) event = make_event();
}

CudaDevice::~CudaDevice() {
  cudaStreamSynchronize(side_stream_.get());
  cudaStreamSynchronize(stream_.get());
}

bool CudaDevice::takes_head_size(int head_dim) const {
  return head_dim <= 128 || shared_bytes_ >= kSharedBytesForWideHeads;
}

void CudaDevice::check_supports(const ModelConfig& config) const {
  if (const auto obstacle = find_gpu_obstacle(config)) refuse("{}: use --device cpu", *obstacle);
  if (!takes_head_size(config.heads.head_dim)) {
    refuse(
        "the model's heads of {} need {} of shared memory, as an A100 or an H100 has, and this GPU "
        "has {}: use --device cpu",
        config.heads.head_dim, format_bytes(kSharedBytesForWideHeads),
        format_bytes(static_cast<int64_t>(shared_bytes_)));
  }
}

std::string CudaDevice::prepare_attention(const HeadShape& heads) {
  if (heads.kv_type != KvType::bf16 || is_hopper_ || heads.head_dim > 128) return {};
  try {
    if (!library_ || !library_->is_for(heads)) {
      library_.reset();
      library_ = open_library_attention(*this, context(), heads);
    }
    return "prefill attention goes through " + library_->name();
  } catch (const LibraryError& error) {
    return fmt::format("prefill attention uses the built-in kernel, which may be slower: {}",
                       error.what());
  }
}

// The evidence comes out of the tenth of memory that the KV leaves by default.
DeviceTuning CudaDevice::tuning() const {
  return {.evidence_bytes_per_pass = total_bytes_ / 64, .sketched_bytes_at_once = 128 * kMiB};
}

std::optional<GpuMemory> CudaDevice::own_memory() const {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the free memory");
  return GpuMemory{static_cast<int64_t>(free), static_cast<int64_t>(total)};
}

DeviceMemory CudaDevice::allocate(int64_t bytes) {
  // Freeing cannot throw, so it must never be the call that waits on a lost rank.
  synchronize();
  void* address = nullptr;
  check(cudaMalloc(&address, bytes), fmt::format("allocate {}", format_bytes(bytes)).c_str());
  return {static_cast<std::byte*>(address), [this](std::byte* freed) { release(freed); }};
}

bool CudaDevice::try_synchronize() noexcept {
  try {
    if (watch_) watch_({});  // a failed transfer may be stuck on its own stream alone
    synchronize();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void CudaDevice::release(std::byte* address) noexcept {
  if (!try_synchronize()) return;  // cudaFree would wait for ever
  graphs_.clear();                 // they may hold the address
  ++num_recording_resets_;
  cudaFree(address);
}

Pin CudaDevice::pin(std::span<std::byte> memory) {
  synchronize();  // pinning may wait for the device, where no watch runs
  if (const cudaError_t status =
          cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault);
      status != cudaSuccess) {
    cudaGetLastError();
    refuse("cannot pin {} of host memory ({}): lower --kv-host", format_bytes(std::ssize(memory)),
           cudaGetErrorString(status));
  }
  return {memory.data(), [this](std::byte* address) {
            if (try_synchronize()) cudaHostUnregister(address);
          }};
}

void CudaDevice::copy_in(std::span<const std::byte> pinned, DeviceBytes to) {
  expect(std::ssize(pinned) == to.size(), "a copy that fills its target");
  check(
      cudaMemcpyAsync(to.address(), pinned.data(), pinned.size(), cudaMemcpyHostToDevice, stream()),
      "upload");
}

void CudaDevice::copy_out(ConstDeviceBytes from, std::span<std::byte> pinned) {
  expect(from.size() == std::ssize(pinned), "a copy that fills its target");
  check(cudaMemcpyAsync(pinned.data(), from.address(), pinned.size(), cudaMemcpyDeviceToHost,
                        stream()),
        "download");
}

Weight CudaDevice::load(const HostTensor& tensor) {
  DeviceMemory memory = allocate(std::ssize(tensor.bytes));
  upload(tensor.bytes, {memory.get(), std::ssize(tensor.bytes)});
  return {tensor.type, tensor.rows, tensor.columns, std::move(memory), tensor.scale_shift};
}

// End to end in one allocation, so that a kernel finds each from the first. Only a change of type
// leaves a gap.
std::vector<Weight> CudaDevice::load_stack(std::span<const HostTensor> tensors) {
  constexpr int64_t kAlignment = 256;
  std::vector<int64_t> starts;
  int64_t total = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool follows = i > 0 && tensors[i].type == tensors[i - 1].type;
    starts.push_back(follows ? total : round_up(total, kAlignment));
    total = starts.back() + std::ssize(tensors[i].bytes);
  }
  const std::shared_ptr<std::byte> memory = allocate(total);
  std::vector<Weight> weights;
  for (const HostTensor& tensor : tensors) {
    std::byte* address = memory.get() + starts[weights.size()];
    upload(tensor.bytes, {address, std::ssize(tensor.bytes)});
    weights.push_back(
        {tensor.type, tensor.rows, tensor.columns, {memory, address}, tensor.scale_shift});
  }
  return weights;
}

std::span<std::byte> CudaDevice::take_staging(size_t bytes) {
  bytes = std::min(bytes, kStagingBytes);
  if (staging_used_ + bytes > kStagingBytes) synchronize();
  const std::span<std::byte> taken(staging_.get() + staging_used_, bytes);
  staging_used_ += round_up(static_cast<int64_t>(bytes), 16);
  return taken;
}

void CudaDevice::upload(std::span<const std::byte> from, DeviceBytes to) {
  expect(std::ssize(from) == to.size(), "an upload that fills its target");
  for (size_t done = 0; done < from.size();) {
    const std::span<std::byte> staged = take_staging(from.size() - done);
    std::memcpy(staged.data(), from.data() + done, staged.size());
    copy_in(staged, to.subspan(static_cast<int64_t>(done), std::ssize(staged)));
    done += staged.size();
  }
}

// Through pinned memory, since a copy to any other would block where no watch runs.
void CudaDevice::download(ConstDeviceBytes from, std::span<std::byte> to) {
  expect(from.size() == std::ssize(to), "a download that fills its target");
  for (size_t done = 0; done < to.size();) {
    const std::span<std::byte> staged = take_staging(to.size() - done);
    copy_out(from.subspan(static_cast<int64_t>(done), std::ssize(staged)), staged);
    synchronize();
    std::memcpy(to.data() + done, staged.data(), staged.size());
    done += staged.size();
  }
}

void CudaDevice::synchronize() {
  const Clock::time_point start = Clock::now();
  for (cudaStream_t awaited : {stream_.get(), side_stream_.get()}) {
    cudaError_t status = cudaErrorNotReady;
    const auto is_finished = [&] {
      status = cudaStreamQuery(awaited);
      if (status == cudaErrorNotReady && watch_) watch_(Clock::now() - start);
      return status != cudaErrorNotReady;
    };
    poll_until(is_finished, Seconds(0.01));  // a nap would add much to a fast step
    check(status, "run its queued work");
  }
  staging_used_ = 0;
}

Aside CudaDevice::run_aside(const std::function<void()>& enqueue) {
  order_after(side_stream_.get(), stream_.get(), before_aside_);
  is_aside_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> restore(&is_aside_,
                                                       [](bool* flag) { *flag = false; });
  enqueue();
  const auto index = static_cast<uint32_t>(num_asides_++ % after_aside_.size());
  check(cudaEventRecord(after_aside_[index].get(), side_stream_.get()), "record an event");
  return Aside{index};
}

void CudaDevice::join(Aside work) {
  const Event& done = after_aside_.at(static_cast<size_t>(work));
  check(cudaStreamWaitEvent(stream_.get(), done.get(), 0), "wait for an event");
}

bool CudaDevice::is_done(Aside work) {
  const cudaError_t status = cudaEventQuery(after_aside_.at(static_cast<size_t>(work)).get());
  if (status != cudaErrorNotReady) check(status, "run its queued work");
  if (status != cudaSuccess && watch_) watch_({});
  return status == cudaSuccess;
}

void CudaDevice::begin_range(const char* name) { nvtxRangePushA(name); }

void CudaDevice::end_range() { nvtxRangePop(); }

int64_t CudaDevice::batch_bucket(int64_t num_rows) const {
  if (num_rows > kLargestPowerBucket) return round_up(num_rows, kLargestPowerBucket / 2);
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(num_rows)));
}

CudaDevice::Graph CudaDevice::record(const std::function<void()>& enqueue) {
  // NCCL's own threads make CUDA calls meanwhile, which the global mode would count as errors.
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "record a graph");
  cudaGraph_t captured = nullptr;
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(stream(), &captured);
    throw;
  }
  check(cudaStreamEndCapture(stream(), &captured), "record a graph");
  const Handle<cudaGraph_t, cudaGraphDestroy> owner(captured);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph, captured, 0), "prepare a graph");
  return Graph(graph);
}

void CudaDevice::run_recorded(int64_t key, const std::function<void()>& enqueue) {
  const auto found = graphs_.find(key);
  if (found == graphs_.end()) {
    enqueue();
    graphs_.emplace(key, nullptr);
    return;
  }
  if (!found->second) found->second = record(enqueue);
  check(cudaGraphLaunch(found->second.get(), stream()), "replay a graph");
}

double CudaDevice::time(const std::function<void()>& enqueue) {
  const Event start = make_event(true);
  const Event end = make_event(true);
  enqueue();  // loads the kernel, and raises the clocks
  check(cudaEventRecord(start.get(), stream()), "record an event");
  enqueue();
  check(cudaEventRecord(end.get(), stream()), "record an event");
  synchronize();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read a timer");
  return milliseconds / 1e3;
}

// The peak is cuBLAS's on random values: zeros draw less power, and would raise the clock.
DeviceLimits CudaDevice::measure_limits(DeviceBytes scratch) {
  // Both grow with the GPU: many times its L2 cache, and about a millisecond of arithmetic.
  const int64_t side = std::bit_floor(static_cast<uint32_t>(num_multiprocessors_)) * int64_t{64};
  const int64_t least_bytes = num_multiprocessors_ * (8 * kMiB);
  DeviceArray<std::byte> own(*this);
  if (scratch.size() < least_bytes) scratch = own.resize(least_bytes);
  const DeviceSpan<Bf16> values = scratch.as<Bf16>().first(3 * side * side);
  fill_with_noise(context(), values);
  const double reading = time([&] { read_all(context(), scratch); });
  const double multiplying = time([&] {
    blas_.multiply(context(), {DType::bf16, side, side, {values.address(), [](const void*) {}}},
                   values.subspan(side * side).address(),
                   {values.subspan(2 * side * side).address(), DType::bf16, side, side});
  });
  return {static_cast<double>(scratch.size()) / reading,
          2 * std::pow(static_cast<double>(side), 3) / multiplying};
}

}  // namespace sfi::cuda
