#pragma once

#include <span>
#include <string>
#include <string_view>

namespace sfi {

// Turns tokens' bytes into valid UTF-8 that is safe to send: it holds back a split character, and
// anything that may be the start of a stop string.
class TextStream {
 public:
  // The stop strings must not be empty, and must outlive the stream: many choices share them.
  explicit TextStream(std::span<const std::string> stops = {}) : stops_(stops) {}

  // Returns the text that is now certain. A stop string and all after it are dropped.
  std::string push(std::string_view bytes);
  // Takes a hidden token, such as a control token, and stops if its `spelling` completes a stop
  // string. Returns the text that is now certain.
  std::string pass_hidden(std::string_view spelling);
  // Returns the text that was held back, for a place that no stop string may span.
  std::string flush() { return stopped_ ? "" : release(held_.size()); }
  // Ends the text, and returns what was held back.
  std::string finish();
  bool is_stopped() const { return stopped_; }
  // The stop string that ended the text, or an empty one.
  std::string_view met_stop() const { return met_stop_; }

 private:
  std::string release(size_t size);

  std::span<const std::string> stops_;
  std::string partial_char_;
  std::string held_;
  std::string_view met_stop_;
  bool stopped_ = false;
};

}  // namespace sfi
