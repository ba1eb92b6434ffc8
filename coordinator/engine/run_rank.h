#pragma once

#include <functional>

#include "coordinator/engine/engine.h"
#include "worker/worker.h"

namespace sfi {

// Runs a rank's worker on the calling thread. On rank 0, it also runs `client` with an Engine on
// another thread. When `client` returns or throws, every rank's worker returns.
void run_rank(Worker& worker, ControlChannel& control, const EngineSettings& settings,
              const std::function<void(Engine&)>& client);

}  // namespace sfi
