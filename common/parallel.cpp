#include "common/parallel.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace sfi {
namespace {

// A waiting thread spins through the usual pause between two kernels. Then it yields, since the
// awaited thread may share its core, and at last it sleeps.
constexpr Seconds kSpinTime{50e-6}, kYieldTime{1e-3};

// One thread's helpers.
class Team {
 public:
  ~Team() {
    for (Helper& helper : helpers_) helper.set(State::ending);
  }

  void run(int num_threads, int64_t num_tasks, const std::function<void(int64_t, int)>& run) {
    while (std::ssize(helpers_) + 1 < num_threads) {
      Helper& helper = helpers_.emplace_back();
      helper.thread = std::jthread(&Team::help, this, std::ref(helper), std::ssize(helpers_));
    }
    run_ = &run;
    num_tasks_ = num_tasks;
    next_task_ = 0;
    for (int i = 0; i + 1 < num_threads; ++i) helpers_[i].set(State::invited);
    take_tasks(0);
    for (int i = 0; i + 1 < num_threads; ++i) {
      if (!helpers_[i].change(State::invited, State::idle)) helpers_[i].wait_while(State::working);
    }
  }

 private:
  enum class State : uint8_t { idle, invited, working, ending };

  struct alignas(64) Helper {
    std::atomic<State> state = State::idle;
    std::mutex mutex;
    std::condition_variable changed;
    std::jthread thread;

    bool change(State from, State to) { return state.compare_exchange_strong(from, to); }

    void set(State next) {
      std::unique_lock lock(mutex);
      state = next;
      lock.unlock();
      changed.notify_all();
    }

    // After waking it spins again, or else a run of short loops would always find it asleep.
    void wait_while(State present) {
      for (auto start = Clock::now(); state == present;) {
        const Seconds waited = Clock::now() - start;
        if (waited > kSpinTime) std::this_thread::yield();
        if (waited < kYieldTime) continue;
        std::unique_lock lock(mutex);
        if (state == present) changed.wait(lock);
        start = Clock::now();
      }
    }
  };

  void take_tasks(int thread) noexcept {
    for (int64_t task = 0; (task = next_task_++) < num_tasks_;) (*run_)(task, thread);
  }

  void help(Helper& helper, int64_t thread) {
    while (helper.state != State::ending) {
      helper.wait_while(State::idle);
      if (!helper.change(State::invited, State::working)) continue;
      take_tasks(static_cast<int>(thread));
      helper.set(State::idle);
    }
  }

  const std::function<void(int64_t, int)>* run_ = nullptr;
  int64_t num_tasks_ = 0;
  std::atomic<int64_t> next_task_ = 0;
  std::deque<Helper> helpers_;
};

}  // namespace

void parallel_for(int num_threads, int64_t num_tasks,
                  const std::function<void(int64_t, int)>& run) {
  thread_local Team team;
  if (num_threads > 1 && num_tasks > 1) {
    team.run(static_cast<int>(std::min<int64_t>(num_threads, num_tasks)), num_tasks, run);
    return;
  }
  for (int64_t task = 0; task < num_tasks; ++task) run(task, 0);
}

// Yielding matters when the awaited rank shares this core. Without it, two ranks beside a busy
// process decode several times slower.
void poll_until(const std::function<bool()>& done, Seconds spin_time) {
  constexpr Seconds kNap{50e-6};
  for (const auto start = Clock::now(); !done();) {
    if (Clock::now() - start < spin_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

}  // namespace sfi
