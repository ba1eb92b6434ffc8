#include "text/jinja/text.h"

#include <algorithm>

namespace sfi::jinja {
namespace {

constexpr size_t kBufferOverheadBytes = 96;

void add_range(std::vector<ByteRange>& ranges, ByteRange range, Budget& budget) {
  if (range.begin == range.end) return;
  if (!ranges.empty() && ranges.back().end == range.begin) {
    ranges.back().end = range.end;
  } else {
    budget.allocate(sizeof range);
    ranges.push_back(range);
  }
}

}  // namespace

struct Text::Buffer {
  QuotedText content;
  bool markup = false;
  bool growable = false;  // within its capacity, so that its bytes never move
};

Text::Text(std::string bytes, bool quoted) : Text(QuotedText{std::move(bytes), {}}) {
  if (quoted && !empty()) buffer_->content.quoted.push_back({0, size()});
}

Text::Text(QuotedText content, bool markup)
    : buffer_(std::make_shared<Buffer>(Buffer{std::move(content), markup})),
      view_(buffer_->content.text) {}

Text Text::concatenate(const Text& left, const Text& right, Budget& budget) {
  const size_t size = left.size() + right.size();
  Text joined = left;
  const bool has_room = left.buffer_ && left.buffer_->growable &&
                        left.window().end == left.buffer_->content.text.size() &&
                        left.window().begin + size <= left.buffer_->content.text.capacity();
  if (!has_room) {
    budget.allocate(kBufferOverheadBytes + right.size());
    QuotedText content;
    content.text.reserve(2 * size);
    left.append_to(content, budget);
    joined = Text(std::move(content));
    joined.buffer_->growable = true;
  }
  right.append_to(joined.buffer_->content, budget);
  joined.view_ = std::string_view(joined.buffer_->content.text).substr(joined.window().begin);
  return joined;
}

ByteRange Text::window() const {
  const auto begin = static_cast<size_t>(view_.data() - buffer_->content.text.data());
  return {begin, begin + size()};
}

bool Text::has_quoted() const {
  return buffer_ && !overlapping(buffer_->content.quoted, window()).empty();
}

bool Text::is_markup() const { return buffer_ && buffer_->markup; }

Text Text::substr(size_t begin, size_t size) const {
  Text part = *this;
  part.view_ = view_.substr(begin, size);
  return part;
}

void Text::append_to(QuotedText& target, Budget& budget) const {
  if (empty()) return;
  budget.allocate(size());
  const ByteRange from = window();
  const size_t to = target.text.size();
  // Leaves room for what follows a long message, which would otherwise be copied again.
  if (to + size() > target.text.capacity()) target.text.reserve((to + size()) / 2 * 3 + 1);
  target.text += view_;
  // Loops by index: `target` may be this text's own buffer, and adding a range may reallocate.
  const std::vector<ByteRange>& ranges = buffer_->content.quoted;
  const std::span<const ByteRange> inside = overlapping(ranges, from);
  const auto first = static_cast<size_t>(inside.data() - ranges.data());
  for (size_t i = first; i < first + inside.size(); ++i) {
    add_range(target.quoted,
              {std::max(ranges[i].begin, from.begin) - from.begin + to,
               std::min(ranges[i].end, from.end) - from.begin + to},
              budget);
  }
}

void TextBuilder::repeat(std::string_view bytes, size_t count, bool quoted) {
  if (bytes.empty()) return;
  budget_.allocate(count, bytes.size());
  budget_.step(count / 4);
  const size_t begin = content_.text.size();
  for (size_t i = 0; i < count; ++i) content_.text += bytes;
  if (quoted) add_range(content_.quoted, {begin, content_.text.size()}, budget_);
}

QuotedText TextBuilder::take() {
  if (all_quoted_ && !content_.text.empty()) content_.quoted = {{0, content_.text.size()}};
  return std::move(content_);
}

Text TextBuilder::finish(bool markup) {
  budget_.allocate(kBufferOverheadBytes);
  return Text(take(), markup);
}

}  // namespace sfi::jinja
