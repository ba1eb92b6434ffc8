// Parallel loops and waits that spin briefly and then sleep, so that they share cores with others.
#pragma once

#include <cstdint>
#include <functional>

#include "common/clock.h"

namespace sfi {

// Calls `run(task, thread)` for each task below `num_tasks`, in any order, on the calling thread
// and up to `num_threads - 1` helpers. `thread` is below `num_threads`. `run` must not throw, nor
// start a loop with several threads.
//
// OpenMP would wait at the end of each loop for every thread, even one that another program has
// pushed off its core. Here a helper that is late just gets no tasks.
void parallel_for(int num_threads, int64_t num_tasks, const std::function<void(int64_t, int)>& run);

// For events that cannot wake a thread: calls `done` until it returns true, with naps between the
// calls once `spin_time` has passed.
void poll_until(const std::function<bool()>& done, Seconds spin_time = Seconds(2e-3));

}  // namespace sfi
