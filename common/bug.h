// Separate from error.h so that CUDA code can include it: nvcc cannot compile fmt 9.
#pragma once

#include <stdexcept>
#include <string>

namespace sfi {

// A broken invariant of our own.
class Bug : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

inline void expect(bool holds, const char* invariant) {
  if (!holds) [[unlikely]] {
    throw Bug(std::string("internal error, expected: ") + invariant);
  }
}

}  // namespace sfi
