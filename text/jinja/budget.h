// What one rendering may spend. Passing a limit throws an InputError that names it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/sizes.h"

namespace sfi::jinja {

struct Limits {
  int64_t max_steps = 20'000'000;
  int64_t max_bytes = 256 * kMiB;  // of all the strings and lists made, freed or not
};

class Budget {
 public:
  // One level of recursion, while it lives.
  class Level {
   public:
    explicit Level(Budget& budget);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --budget_.depth_; }

   private:
    Budget& budget_;
  };

  explicit Budget(const Limits& limits) : limits_(limits) {}

  // A step is about the work of evaluating a name or visiting an element.
  void step(size_t count = 1) {
    if (count > static_cast<size_t>(limits_.max_steps) - num_steps_) refuse_steps();
    num_steps_ += count;
  }

  void scan(size_t num_bytes) { step(1 + num_bytes / kBytesPerStep); }

  // Call this before making them.
  void allocate(size_t count, size_t bytes_each = 1);

 private:
  static constexpr size_t kBytesPerStep = 16;

  [[noreturn]] void refuse_steps() const;

  Limits limits_;
  size_t num_steps_ = 0;
  size_t num_bytes_ = 0;
  int depth_ = 0;
};

}  // namespace sfi::jinja
