// Runs a kernel's threads as fibers, a block at a time.
//
// A warp runs as far as it can before the next one starts, and blocks take their warps forwards,
// backwards or shuffled, so a missing barrier changes the result. Shared memory starts as NaN.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <functional>
#include <string>

namespace sfi::emulator {

inline constexpr int kLanes = 32;

// Reports a misuse of the GPU and ends the process.
[[noreturn]] void fault(const std::string& what);

inline void require(bool holds, const char* rule) {
  if (!holds) fault(rule);
}

struct Coordinates {
  uint3 thread, block;
  dim3 block_size, grid_size;
};

// Of the running fiber.
const Coordinates& coordinates();
void* shared_bytes();
bool& has_waited();  // for earlier kernels

void run_grid(dim3 grid, unsigned threads, size_t shared_size, const std::function<void()>& kernel);

void sync_block();
// Lets the other warps run meanwhile. Faults if all of the block's threads come to wait.
void wait_until(const std::function<bool()>& holds);

// Waits until all of the warp's lanes have called it with the same `operation`, which then runs
// once on all of their operands.
using WarpOperation = void (*)(const std::array<void*, kLanes>& operands);
void in_warp(WarpOperation operation, void* operand);

// cp.async: the target is NaN from the start of a copy to the wait that covers its group.
void start_copy(void* to, const void* from, bool read);
void commit_copies();
void wait_for_copies(int pending_groups);

// wgmma: a product runs only at the wait that covers it.
void start_product(std::function<void()> product);
void finish_products(size_t num_pending);

// Faults unless these 16 bytes are aligned and in the block's shared memory.
void check_shared_row(const void* address);

}  // namespace sfi::emulator
