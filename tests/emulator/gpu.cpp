#include "tests/emulator/gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <cstring>
#include <fstream>
#include <thread>

#include "common/machine.h"
#include "common/random.h"
#include "common/sizes.h"
#include "tests/emulator/threads.h"

namespace sfi::emulator {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kAlignment = 256;
constexpr size_t kMostPoisonedBytes = 64 * kMiB;  // a larger pool is left untouched past this

}  // namespace

Gpu& Gpu::current() {
  thread_local Gpu gpu;
  return gpu;
}

bool suffers(const char* trouble) { return environment_variable("SFI_EMULATOR_FAULT") == trouble; }

bool only_lists_launches() {
  static const bool lists = environment_variable("SFI_EMULATOR_LAUNCHES").has_value();
  return lists;
}

size_t Gpu::total_bytes() { return (only_lists_launches() ? 80 : 16) * kGiB; }

// An allocation ends at a guard page, as near as its alignment allows.
void* Gpu::allocate(size_t bytes) {
  if (bytes > free_bytes()) return nullptr;
  const int64_t aligned = round_up(std::max<int64_t>(static_cast<int64_t>(bytes), 1), kAlignment);
  const int64_t mapped = round_up(aligned, kPageBytes);
  void* mapping = ::mmap(nullptr, mapped + kPageBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  if (!only_lists_launches())
    std::memset(mapping, 0xFF, std::min<size_t>(mapped, kMostPoisonedBytes));
  ::mprotect(mapping, mapped + kPageBytes, PROT_NONE);
  std::byte* address = static_cast<std::byte*>(mapping) + (mapped - aligned);
  allocations_[address] = {static_cast<std::byte*>(mapping), static_cast<size_t>(mapped), bytes};
  ++counters.allocations;
  return address;
}

void Gpu::free(void* address) {
  const auto found = allocations_.find(static_cast<std::byte*>(address));
  require(found != allocations_.end(), "cudaFree of what cudaMalloc did not return");
  ::munmap(found->second.mapping, found->second.mapped_bytes + kPageBytes);
  allocations_.erase(found);
}

size_t Gpu::free_bytes() const {
  size_t left = suffers("full") ? 64 * kMiB : total_bytes();
  if (suffers("nearly-full"))
    left = total_bytes() / 10 + 42 * kMiB;  // 10 MiB past the reserve and cuBLAS
  for (const auto& [address, allocation] : allocations_) left -= allocation.bytes;
  return left;
}

void Gpu::check_range(const void* address, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(address);
  auto found = allocations_.upper_bound(first);
  require(found != allocations_.begin(), "a pointer is not to device memory");
  --found;
  require(first + bytes <= found->first + found->second.bytes,
          "a range leaves its device allocation");
}

void Gpu::protect(int protection) const {
  for (const auto& [address, allocation] : allocations_)
    ::mprotect(allocation.mapping, allocation.mapped_bytes, protection);
}

void Gpu::open_memory() {
  if (!std::exchange(memory_is_open_, true)) protect(PROT_READ | PROT_WRITE);
}

void Gpu::enqueue(cudaStream_t stream, Operation operation) {
  require(streams.contains(stream), "work goes to the default stream, or to another thread's");
  Queue& queue = *stream->queue;
  if (queue.captured) {
    queue.captured->push_back(std::move(operation));
    return;
  }
  queue.operations.push_back(std::move(operation));
  ++queue.num_queued;
}

bool Gpu::advance(Queue& queue, int64_t count) {
  for (; queue.num_done < count; ++queue.num_done) {
    if (!queue.operations.front()()) return false;
    queue.operations.pop_front();
  }
  return true;
}

bool Gpu::poll(Queue& queue, int64_t count) {
  // Half of the time the other streams race ahead, as far as their own waits let them.
  thread_local uint64_t num_polls = 0;
  if (random_bits(0, num_polls++) % 2 == 0) {
    for (cudaStream_t other : streams) {
      if (other->queue.get() != &queue) advance(*other->queue, other->queue->num_queued);
    }
  }
  const bool done = advance(queue, count);
  if (std::exchange(memory_is_open_, false)) protect(PROT_NONE);
  return done;
}

void Gpu::finish(Queue& queue) {
  while (!poll(queue, queue.num_queued)) std::this_thread::yield();
}

bool Gpu::is_capturing() const {
  return std::ranges::any_of(
      streams, [](cudaStream_t stream) { return stream->queue->captured.has_value(); });
}

void launch(const void* kernel, const std::type_info& argument, dim3 grid, unsigned threads,
            size_t shared_bytes, cudaStream_t stream, std::function<void()> run) {
  Gpu& gpu = Gpu::current();
  if (threads == 0 || threads > 1024 || grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 ||
      grid.y > 65535 || grid.z == 0 || grid.z > 65535) {
    gpu.last_error = cudaErrorInvalidConfiguration;
    return;
  }
  if (shared_bytes > std::max<size_t>(48 * kKiB, gpu.shared_bytes_allowed[kernel])) {
    gpu.last_error = cudaErrorInvalidValue;
    return;
  }
  require(threads % kLanes == 0, "only whole warps are emulated");
  ++gpu.counters.kernels_launched;
  if (only_lists_launches()) {
    static std::ofstream list(environment_variable("SFI_EMULATOR_LAUNCHES").value_or(""));
    list << boost::core::demangle(argument.name()) << '\t' << kernel << '\t'
         << uint64_t{grid.x} * grid.y * grid.z << '\n'
         << std::flush;
    return;
  }
  gpu.enqueue(stream, [=, &gpu, run = std::move(run)] {
    gpu.open_memory();
    run_grid(grid, threads, shared_bytes, run);
    return true;
  });
}

}  // namespace sfi::emulator
