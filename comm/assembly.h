#pragma once

#include <functional>
#include <string_view>

#include "comm/hosts.h"

namespace sfi {

// Lets the ranks agree during start-up. Every rank makes the same calls, and an error on any rank
// becomes the same InputError on all.
struct Assembly {
  Hosts hosts;
  std::function<std::vector<std::string>(const std::string&)> all_gather;

  // Runs `step`, and throws the first rank's error if it threw on any.
  void agree(const std::function<void()>& step) const;
  // Throws unless all ranks give the same `value`. The error names a rank in the minority.
  void require_same(std::string_view what, const std::string& value, std::string_view remedy) const;
};

}  // namespace sfi
