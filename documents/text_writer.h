#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sfi {

// Lays out a document's paragraphs and tables as plain text. Breaks that meet become one, and none
// stands at the start or the end.
class TextWriter {
 public:
  void add(std::string_view text);
  // A list item's number, or a heading's mark. It stays on the line of the next text.
  void add_label(std::string_view label);
  // Call this at the end of the item, so that an empty one does not label what follows it.
  void end_label() { follows_label_ = false; }
  void add_space() { request(Break::space); }
  void end_line() { request(Break::line); }
  void end_paragraph() { request(Break::paragraph); }
  // Writes `| a | b |`. A table that only lays out a page keeps its cells' paragraphs instead.
  void add_row(std::vector<std::string> cells);

  std::string take();

 private:
  enum class Break : unsigned char { none, space, line, paragraph };

  void request(Break kind);

  std::string text_;
  Break pending_ = Break::none;
  bool follows_label_ = false;
};

// What stands for a picture in the text. `description` is its alternative text, and may be empty.
std::string picture_mark(std::string_view description);

}  // namespace sfi
