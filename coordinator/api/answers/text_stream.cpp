#include "coordinator/api/answers/text_stream.h"

#include <algorithm>

#include "common/utf8.h"

namespace sfi {

std::string TextStream::release(size_t size) {
  std::string text = held_.substr(0, size);
  held_.erase(0, size);
  return text;
}

std::string TextStream::push(std::string_view bytes) {
  if (stopped_) return {};
  partial_char_ += bytes;
  const size_t whole = size_without_partial_char(partial_char_);
  held_ += repair_utf8(std::string_view(partial_char_).substr(0, whole));
  partial_char_.erase(0, whole);

  size_t first_stop = std::string::npos;
  for (const std::string& stop : stops_) {
    if (const size_t at = held_.find(stop); at < first_stop) {
      first_stop = at;
      met_stop_ = stop;
    }
  }
  if (first_stop != std::string::npos) {
    stopped_ = true;
    return release(first_stop);
  }
  size_t certain = 0;
  const auto may_start_here = [&](const std::string& stop) {
    return stop.starts_with(std::string_view(held_).substr(certain));
  };
  while (certain < held_.size() && std::ranges::none_of(stops_, may_start_here)) ++certain;
  return release(certain);
}

std::string TextStream::pass_hidden(std::string_view spelling) {
  for (const std::string_view stop : stops_) {
    if (stopped_ || spelling.empty() || !stop.ends_with(spelling)) continue;
    const std::string_view before = stop.substr(0, stop.size() - spelling.size());
    stopped_ = held_.ends_with(before);
    if (!stopped_) continue;
    met_stop_ = stop;
    return release(held_.size() - before.size());
  }
  return {};
}

std::string TextStream::finish() {
  if (stopped_) return {};
  stopped_ = true;
  return held_ + repair_utf8(partial_char_);
}

}  // namespace sfi
