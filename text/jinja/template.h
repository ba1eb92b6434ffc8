// A Jinja template, rendered as the sandbox of transformers renders it.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace sfi::jinja {

struct Statement;

inline constexpr int64_t kMaxSourceBytes = kMiB;

// Immutable, so safe to share between threads. Copies share the parsed form.
class Template {
 public:
  // Refuses bad syntax, and by name whatever we do not support, as "line N: PROBLEM".
  explicit Template(std::string_view source);

  // The limits are `base` and an allowance for the size of `variables`, in which a later duplicate
  // wins. Any failure is an InputError with the field "messages".
  QuotedText render(Value::Items variables, const Limits& base = {}) const;

 private:
  std::shared_ptr<const std::vector<Statement>> program_;
};

}  // namespace sfi::jinja
