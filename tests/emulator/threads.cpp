#include "tests/emulator/threads.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "common/random.h"

namespace sfi::emulator {
namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = (32 * 1024) + 192;  // uneven, so that the stacks share no cache sets
constexpr size_t kMaxThreads = 1024;
constexpr size_t kCopyBytes = 16;

enum class State : uint8_t { ready, at_warp_operation, at_barrier, at_condition, done };

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int group;
};

struct Thread {
  context::fiber fiber, scheduler;
  Coordinates coordinates{};
  State state = State::done;
  WarpOperation operation = nullptr;
  void* operand = nullptr;
  std::vector<Copy> copies;
  std::vector<std::function<void()>> products;
  const std::function<bool()>* condition = nullptr;
  int num_groups = 0;
  bool has_waited = false;
};

struct alignas(128) SharedLine {
  std::array<std::byte, 128> bytes;
};

struct Machine {
  std::vector<Thread> threads{kMaxThreads};
  std::unique_ptr<std::byte[]> stacks =
      std::make_unique_for_overwrite<std::byte[]>(kMaxThreads * kStackBytes);
  std::vector<SharedLine> shared;
  size_t shared_size = 0;
  uint64_t blocks_run = 0;
};

// A model that a loaded library may use at the speed of an executable's own variables.
[[gnu::tls_model("initial-exec")]] thread_local Thread* running = nullptr;

Machine& machine() {
  thread_local Machine instance;
  return instance;
}

struct OwnStack {
  std::byte* top;

  context::stack_context allocate() const { return {kStackBytes, top}; }
  void deallocate(context::stack_context& /*stack*/) const {}
};

void pause(State state) {
  Thread& self = *running;
  self.state = state;
  self.scheduler = std::move(self.scheduler).resume();
}

// Until every lane has ended or waits at a barrier.
void run_warp(Thread* lanes, bool backwards) {
  while (true) {
    for (int i = 0; i < kLanes; ++i) {
      running = &lanes[backwards ? kLanes - 1 - i : i];
      if (running->state == State::ready) running->fiber = std::move(running->fiber).resume();
    }
    std::array<void*, kLanes> operands{};
    int waiting = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane].state != State::at_warp_operation) continue;
      require(lanes[lane].operation == lanes[0].operation,
              "a warp's lanes reach different operations");
      operands[lane] = lanes[lane].operand;
      lanes[lane].state = State::ready;
      ++waiting;
    }
    if (waiting == 0) return;
    require(waiting == kLanes, "a warp operation lacks some of its lanes");
    lanes[0].operation(operands);
  }
}

// Returns how many threads may go on.
uint64_t wake(std::span<Thread> threads) {
  const bool has_conditions = std::ranges::count(threads, State::at_condition, &Thread::state) > 0;
  uint64_t num_woken = 0;
  for (Thread& thread : threads) {
    if (has_conditions ? thread.state != State::at_condition || !(*thread.condition)()
                       : thread.state != State::at_barrier)
      continue;
    thread.state = State::ready;
    ++num_woken;
  }
  require(num_woken > 0 || !has_conditions, "a block waits for ever");
  return num_woken;
}

void run_block(Machine& m, unsigned num_threads) {
  const uint64_t seed = m.blocks_run++;
  std::vector<size_t> warps(num_threads / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  const uint64_t order = random_bits(seed, 0) % 3;
  if (order == 1) std::ranges::reverse(warps);
  for (uint64_t phase = 1, waiting = 1; waiting > 0; ++phase) {
    if (order == 2)
      std::ranges::sort(warps, {},
                        [&](size_t warp) { return random_bits(random_bits(seed, phase), warp); });
    for (const size_t warp : warps) run_warp(&m.threads[warp * kLanes], order == 1);
    waiting = wake(std::span(m.threads).first(num_threads));
  }
}

}  // namespace

void fault(const std::string& what) {
  std::fputs(("GPU emulator: " + what + "\n").c_str(), stderr);
  std::abort();
}

const Coordinates& coordinates() { return running->coordinates; }

bool& has_waited() { return running->has_waited; }

void* shared_bytes() { return machine().shared.data(); }

void run_grid(dim3 grid, unsigned threads, size_t shared_size,
              const std::function<void()>& kernel) {
  constexpr size_t kLine = sizeof(SharedLine);
  Machine& m = machine();
  m.shared_size = shared_size;
  m.shared.resize(shared_size / kLine + 2);
  auto* shared = reinterpret_cast<std::byte*>(m.shared.data());
  for (uint64_t block = 0; block < uint64_t{grid.x} * grid.y * grid.z; ++block) {
    const uint3 index{static_cast<unsigned>(block % grid.x),
                      static_cast<unsigned>(block / grid.x % grid.y),
                      static_cast<unsigned>(block / grid.x / grid.y)};
    std::fill_n(shared, shared_size + kLine, std::byte{0xFF});
    for (unsigned i = 0; i < threads; ++i) {
      Thread& thread = m.threads[i];
      thread.coordinates = {{i, 0, 0}, index, dim3(threads), grid};
      thread.state = State::ready;
      thread.copies.clear();
      thread.fiber =
          context::fiber(std::allocator_arg, OwnStack{m.stacks.get() + (i + 1) * kStackBytes},
                         [&thread, &kernel](context::fiber&& scheduler) {
                           thread.scheduler = std::move(scheduler);
                           kernel();
                           require(thread.products.empty(), "a product is never awaited");
                           thread.state = State::done;
                           return std::move(thread.scheduler);
                         });
    }
    run_block(m, threads);
    require(
        std::count(shared + shared_size, shared + shared_size + kLine, std::byte{0xFF}) == kLine,
        "a kernel writes past its shared memory");
  }
}

void sync_block() { pause(State::at_barrier); }

void wait_until(const std::function<bool()>& holds) {
  running->condition = &holds;
  while (!holds()) pause(State::at_condition);
}

void start_product(std::function<void()> product) {
  running->products.push_back(std::move(product));
}

void finish_products(size_t num_pending) {
  for (auto& products = running->products; products.size() > num_pending;
       products.erase(products.begin()))
    products.front()();
}

void in_warp(WarpOperation operation, void* operand) {
  running->operation = operation;
  running->operand = operand;
  pause(State::at_warp_operation);
}

void check_shared_row(const void* address) {
  const Machine& m = machine();
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(m.shared.data());
  require(offset % kCopyBytes == 0 && offset < m.shared_size,
          "16 bytes are misaligned or outside shared memory");
}

void start_copy(void* to, const void* from, bool read) {
  check_shared_row(to);
  require(reinterpret_cast<uintptr_t>(from) % kCopyBytes == 0,
          "cp.async reads a misaligned address");
  std::memset(to, 0xFF, kCopyBytes);
  running->copies.push_back({to, read ? from : nullptr, running->num_groups});
}

void commit_copies() { ++running->num_groups; }

void wait_for_copies(int pending_groups) {
  std::erase_if(running->copies, [&](const Copy& copy) {
    if (copy.group >= running->num_groups - pending_groups) return false;
    std::memset(copy.to, 0, kCopyBytes);
    if (copy.from != nullptr) std::memcpy(copy.to, copy.from, kCopyBytes);
    return true;
  });
}

}  // namespace sfi::emulator
