// Strings that share their bytes, and know which of them are quoted.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/jinja/budget.h"
#include "text/quoted_text.h"

namespace sfi::jinja {

// An immutable view that keeps its buffer alive.
class Text {
 public:
  Text() = default;
  Text(std::string bytes, bool quoted);
  explicit Text(QuotedText content, bool markup = false);

  // Appends in place where it can, so that a template's loop of `+` takes linear time. The result's
  // buffer may still grow, so it must not be shared with other threads.
  static Text concatenate(const Text& left, const Text& right, Budget& budget);

  std::string_view view() const { return view_; }
  size_t size() const { return view_.size(); }
  bool empty() const { return view_.empty(); }
  bool has_quoted() const;
  // Whether it came from the filter `safe` or `escape`. If so, `+` HTML-escapes the other operand.
  bool is_markup() const;

  Text substr(size_t begin, size_t size = std::string_view::npos) const;
  void append_to(QuotedText& target, Budget& budget) const;

 private:
  struct Buffer;

  ByteRange window() const;

  std::shared_ptr<Buffer> buffer_;
  std::string_view view_;
};

class TextBuilder {
 public:
  explicit TextBuilder(Budget& budget) : budget_(budget) {}

  Budget& budget() const { return budget_; }
  void append(const Text& text) { text.append_to(content_, budget_); }
  void append(std::string_view bytes, bool quoted = false) { repeat(bytes, 1, quoted); }
  void repeat(std::string_view bytes, size_t count, bool quoted = false);

  // Makes all of the result quoted, if `quoted`.
  void quote_all_if(bool quoted) { all_quoted_ |= quoted; }

  // The builder must not be used after either of these.
  QuotedText take();
  Text finish(bool markup = false);

 private:
  Budget& budget_;
  QuotedText content_;
  bool all_quoted_ = false;
};

}  // namespace sfi::jinja
