#pragma once

#include <thread>

#include "comm/control_channel.h"

namespace sfi {

// While it lives, SIGINT, SIGTERM, SIGUSR1 and SIGHUP on this rank ask the whole job to stop, and a
// second SIGINT ends the process. Afterwards the others are ignored, since the job is stopping. A
// process has one.
class StopSignals {
 public:
  explicit StopSignals(ControlChannel& control);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

 private:
  std::jthread thread_;
};

}  // namespace sfi
