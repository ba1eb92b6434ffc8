// Where jobs and pages are kept when no flag says.
#pragma once

#include <filesystem>
#include <string>

#include "common/machine.h"

namespace sfi {

inline std::filesystem::path user_state_folder() {
  const std::filesystem::path states =
      environment_variable("XDG_STATE_HOME").value_or(home_folder() / ".local/state");
  return states / "sfi";
}

// Of all the user's commands but `serve`.
inline std::filesystem::path default_kv_folder() { return user_state_folder() / "kv"; }

// One for each port, so that servers on a host do not meet.
inline std::filesystem::path default_state_folder(int port) {
  return user_state_folder() / ("port-" + std::to_string(port));
}

}  // namespace sfi
