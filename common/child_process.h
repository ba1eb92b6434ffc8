// Running another program, or this one for work that cannot be trusted to end.
#pragma once

#include <cstdint>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "common/sizes.h"

namespace sfi {

inline constexpr const char* kThisProgram = "/proc/self/exe";
// The exit code of a program that could not be started, as in a shell.
inline constexpr int kCouldNotStart = 127;

struct ChildResult {
  std::string output;
  std::string errors;  // the start of its standard error, or why it could not be started
  int exit_code = 0;
  int signal = 0;  // that ended it

  bool succeeded() const { return exit_code == 0 && signal == 0; }
};

struct ChildOptions {
  std::string_view input;  // the child can seek in it
  int64_t max_output_bytes = kMiB;
  std::stop_token stop;  // sends the child SIGTERM
};

// Runs `words`, with no shell, and waits for its end. Any output past the limit is cut off.
ChildResult run_child(const std::vector<std::string>& words, const ChildOptions& options = {});

struct ChildLimits {
  int64_t processor_seconds = 0;
  int64_t memory_bytes = 0;
  int64_t output_bytes = 0;
};

// For a child that is this program. It closes the descriptors that it inherited, sets limits that
// its own children share, and makes all of them die with the parent or at SIGTERM or SIGALRM.
void confine_this_process(const ChildLimits& limits);

}  // namespace sfi
