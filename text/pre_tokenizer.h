#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "common/json.h"

namespace sfi {

// Cuts text into the words that BPE encodes one by one. Safe to share between threads.
class PreTokenizer {
 public:
  // `settings` is the `pre_tokenizer` of a tokenizer.json.
  explicit PreTokenizer(const JsonField& settings);
  PreTokenizer(PreTokenizer&&) noexcept;
  ~PreTokenizer();

  // Calls `on_word` for each word of `text`, which is valid UTF-8, until it returns false.
  void split(std::string_view text, const std::function<bool(std::string_view)>& on_word) const;

  bool adds_prefix_space() const;

 private:
  struct Stage;
  class Run;

  void add_stages(const JsonField& settings);

  std::vector<Stage> stages_;
  bool byte_level_ = false;
};

}  // namespace sfi
