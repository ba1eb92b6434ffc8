// An emulated GPU's memory and streams. Each host thread has a GPU of its own.
//
// Queued work runs only when the host asks whether it has, with other streams now left behind and
// now ahead, so a missing wait shows. Device memory starts as NaN, and the host cannot touch it
// between operations.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <typeinfo>
#include <utility>
#include <vector>

#include "tests/emulator/counters.h"

namespace sfi::emulator {

// Returns false if it cannot finish yet; it is then called again later.
using Operation = std::function<bool()>;

struct Queue {
  std::deque<Operation> operations;
  int64_t num_queued = 0, num_done = 0;
  std::optional<std::vector<Operation>> captured;
};

class Gpu {
 public:
  static Gpu& current();

  // Null if there is no room.
  void* allocate(size_t bytes);
  void free(void* address);
  size_t free_bytes() const;
  // Faults unless the range lies in one allocation.
  void check_range(const void* address, size_t bytes) const;
  // Operations call it before they touch device memory.
  void open_memory();

  void enqueue(cudaStream_t stream, Operation operation);
  // Runs the first `count` operations ever queued there. Returns false if one must wait.
  bool advance(Queue& queue, int64_t count);
  // The same for the host's calls: device memory is closed again afterwards.
  bool poll(Queue& queue, int64_t count);
  void finish(Queue& queue);
  bool is_capturing() const;

  static size_t total_bytes();
  std::set<cudaStream_t> streams;
  std::map<const void*, size_t> pinned;
  std::map<const void*, size_t> shared_bytes_allowed;  // by kernel
  cudaError_t last_error = cudaSuccess;
  Counters counters{};

 private:
  struct Allocation {
    std::byte* mapping;
    size_t mapped_bytes;  // without the guard page
    size_t bytes;
  };

  void protect(int protection) const;

  std::map<const std::byte*, Allocation> allocations_;
  bool memory_is_open_ = false;
};

// With SFI_EMULATOR_LAUNCHES, the GPU is as large as an H100 and computes nothing. It only lists
// its launches in the file of that name: the type of each kernel's argument, its address and its
// blocks.
bool only_lists_launches();

void launch(const void* kernel, const std::type_info& argument, dim3 grid, unsigned threads,
            size_t shared_bytes, cudaStream_t stream, std::function<void()> run);

// Whether SFI_EMULATOR_FAULT names this trouble.
bool suffers(const char* trouble);

}  // namespace sfi::emulator

struct CUstream_st {
  std::shared_ptr<sfi::emulator::Queue> queue = std::make_shared<sfi::emulator::Queue>();
};
