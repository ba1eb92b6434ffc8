// Stand-ins for the CUDA runtime's functions, declared by NVIDIA's own header.
#include <algorithm>
#include <cstring>
#include <sstream>

#include "common/clock.h"
#include "common/machine.h"
#include "common/random.h"
#include "tests/emulator/gpu.h"
#include "tests/emulator/threads.h"

using sfi::emulator::Gpu;
using sfi::emulator::only_lists_launches;
using sfi::emulator::Operation;
using sfi::emulator::Queue;
using sfi::emulator::require;
using sfi::emulator::suffers;

struct CUevent_st {
  bool timed;
  std::shared_ptr<Queue> queue;
  int64_t count = 0;  // of that queue's operations
  std::shared_ptr<sfi::Clock::time_point> time;
};

struct CUgraph_st {
  std::vector<Operation> operations;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

constexpr int kNumGpus = 4;

bool is_hopper() {
  return only_lists_launches() || sfi::environment_variable("SFI_EMULATOR_GPU") == "hopper";
}

// Otherwise it has as little as sm_86, the least of the GPUs supported.
int most_shared_bytes() { return (is_hopper() ? 227 : 99) * 1024; }

Gpu& gpu() { return Gpu::current(); }

cudaError_t fail(cudaError_t error) { return gpu().last_error = error; }

int visible_gpus() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return kNumGpus;
  const std::string_view text(list);
  return text.empty() ? 0 : static_cast<int>(std::ranges::count(text, ',')) + 1;
}

// Which of the host's GPUs it is. SFI_EMULATOR_FIRST_GPU stands for a cgroup that hides those
// before it.
int64_t physical_gpu(int device) {
  std::istringstream hidden(sfi::environment_variable("SFI_EMULATOR_FIRST_GPU").value_or("0"));
  int64_t first = 0;
  hidden >> first;
  int64_t number = device;
  if (const auto visible = sfi::environment_variable("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(*visible);
    for (int at = 0; at <= device; ++at) (list >> number).ignore();
  }
  return first + number;
}

bool is_pinned(const void* address, size_t bytes) {
  auto found = gpu().pinned.upper_bound(address);
  if (found == gpu().pinned.begin()) return false;
  --found;
  return static_cast<const std::byte*>(address) + bytes <=
         static_cast<const std::byte*>(found->first) + found->second;
}

void finish_all() {
  for (cudaStream_t stream : gpu().streams) gpu().finish(*stream->queue);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

void sfi_emulator_counters(sfi::emulator::Counters* counters) { *counters = gpu().counters; }

cudaError_t cudaGetLastError() { return std::exchange(gpu().last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default:
      return "another error";
  }
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = suffers("old-driver") ? 11040 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (suffers("old-driver")) return fail(cudaErrorInsufficientDriver);
  if (visible_gpus() == 0) return fail(cudaErrorNoDevice);
  *count = visible_gpus();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < visible_gpus() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;  // each thread has a GPU of its own, whatever its number
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= visible_gpus()) return fail(cudaErrorInvalidDevice);
  *properties = {};
  std::ranges::copy("emulated GPU " + std::to_string(device), properties->name);
  properties->uuid.bytes[0] = static_cast<char>(physical_gpu(device));
  properties->major = suffers("old-gpu") ? 7 : 8 + int{is_hopper()};
  properties->multiProcessorCount = only_lists_launches() ? 132 : 4;
  properties->sharedMemPerBlockOptin = most_shared_bytes();
  properties->totalGlobalMem = Gpu::total_bytes();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = gpu().free_bytes();
  *total = Gpu::total_bytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (gpu().is_capturing()) return fail(cudaErrorStreamCaptureUnsupported);
  *address = gpu().allocate(bytes);
  return *address != nullptr ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

// The real one may wait for all work, but does not promise to.
cudaError_t cudaFree(void* address) {
  require(!gpu().is_capturing(), "cudaFree while a graph is being captured");
  gpu().free(address);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  if (gpu().is_capturing()) return fail(cudaErrorStreamCaptureUnsupported);
  *address = ::operator new(bytes);
  gpu().pinned[*address] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  finish_all();
  gpu().pinned.erase(address);
  ::operator delete(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  if (gpu().is_capturing()) return fail(cudaErrorStreamCaptureUnsupported);
  if (is_pinned(address, 1)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  gpu().pinned[address] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  return gpu().pinned.erase(address) == 1 ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

// Pinned memory is read or written only when the copy runs, which is put off at random.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  require(kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost,
          "a kind of copy that is not emulated");
  const bool uploads = kind == cudaMemcpyHostToDevice;
  require(is_pinned(uploads ? from : to, bytes),
          "a copy from or to pageable memory would block the host");
  gpu().check_range(uploads ? to : from, bytes);
  if (only_lists_launches() && bytes >= 1'000'000) return cudaSuccess;  // weights
  gpu().enqueue(stream, [=] {
    thread_local uint64_t num_tries = 0;
    if (sfi::random_bits(1, num_tries++) % 4 == 0) return false;
    gpu().open_memory();
    std::memcpy(to, from, bytes);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->ptxVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > most_shared_bytes())
    return fail(cudaErrorInvalidValue);
  gpu().shared_bytes_allowed[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  *stream = *gpu().streams.insert(new CUstream_st).first;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  require(gpu().streams.erase(stream) == 1, "a stream is destroyed twice, or by another thread");
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (stream->queue->captured) return fail(cudaErrorStreamCaptureUnsupported);
  const bool was_busy = !stream->queue->operations.empty();
  if (!gpu().poll(*stream->queue, stream->queue->num_queued)) return cudaErrorNotReady;
  gpu().counters.waits += int{was_busy};
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream->queue->captured) return fail(cudaErrorStreamCaptureUnsupported);
  gpu().finish(*stream->queue);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{(flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  require(!stream->queue->captured, "events inside a graph are not emulated");
  event->time = std::make_shared<sfi::Clock::time_point>();
  gpu().enqueue(stream, [time = event->time] {
    *time = sfi::Clock::now();
    return true;
  });
  event->queue = stream->queue;
  event->count = stream->queue->num_queued;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return !event->queue || gpu().poll(*event->queue, event->count) ? cudaSuccess : cudaErrorNotReady;
}

// It waits for the record that came before it, whatever is recorded later.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (!event->queue) return cudaSuccess;
  gpu().enqueue(stream, [queue = event->queue, count = event->count] {
    return gpu().advance(*queue, count);
  });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (cudaEvent_t event : {start, end}) {
    if (!event->timed || !event->queue) return fail(cudaErrorInvalidResourceHandle);
    if (event->queue->num_done < event->count) return cudaErrorNotReady;
  }
  *milliseconds = static_cast<float>(1e3 * sfi::seconds_between(*start->time, *end->time));
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream->queue->captured) return fail(cudaErrorIllegalState);
  stream->queue->captured.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!stream->queue->captured) return fail(cudaErrorIllegalState);
  *graph = new CUgraph_st{*std::exchange(stream->queue->captured, std::nullopt)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *ready = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  ++gpu().counters.graphs_launched;
  if (suffers("endless-graph")) gpu().enqueue(stream, [] { return false; });
  for (const Operation& operation : ready->operations) gpu().enqueue(stream, operation);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  delete ready;
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
