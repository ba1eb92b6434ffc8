// What the Communicator suite runs on. Each test program defines it for its transport.
#pragma once

#include <functional>

#include "comm/links.h"

namespace sfi::test {

struct Rank {
  Device& device;
  ControlChannel& control;
  Communicator& communicator;
};

// Runs `body` on every rank, for each size of job that the program can make.
void on_every_rank(const std::function<void(const Rank&)>& body);
// The same, with all the ranks in one group.
void on_every_member(const std::function<void(Device&, Group&)>& body);

}  // namespace sfi::test
