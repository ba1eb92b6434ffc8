#include "text/jinja/budget.h"

#include "common/error.h"

namespace sfi::jinja {
namespace {

constexpr int kMaxDepth = 1000;  // under 1 MiB of stack

}  // namespace

Budget::Level::Level(Budget& budget) : budget_(budget) {
  if (budget.depth_ == kMaxDepth) refuse("it passed the depth limit of {} levels", kMaxDepth);
  budget.step();
  ++budget.depth_;
}

void Budget::allocate(size_t count, size_t bytes_each) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes) ||
      bytes > static_cast<size_t>(limits_.max_bytes) - num_bytes_) {
    refuse("it passed the size limit of {}", format_bytes(limits_.max_bytes));
  }
  num_bytes_ += bytes;
}

void Budget::refuse_steps() const { refuse("it passed the step limit of {}", limits_.max_steps); }

}  // namespace sfi::jinja
