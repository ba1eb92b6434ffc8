#pragma once

#include <functional>

#include "comm/transport.h"

namespace sfi {

struct Command {
  std::string name = "help";
  std::function<void(Job&)> run;  // on every rank
  Seconds peer_timeout;
  std::optional<std::string> error;  // of a bad command line, which has nothing to run
};

// For --help and --version, the command prints on rank 0.
Command parse_command_line(int argc, const char* const* argv);

}  // namespace sfi
