#pragma once

#include <string>
#include <vector>

namespace sfi {

// A word of a PDF's page. Its box is in points from the top left corner.
struct PlacedWord {
  std::string text;
  double left = 0, top = 0, right = 0, bottom = 0;

  double height() const { return bottom - top; }
};

// Joins a page's words, which come in the order in which the file draws them. Word processors,
// browsers and TeX draw in reading order, so columns need no guessing. The boxes only place the
// spaces, make each row of a table one line with tabs, and put a form's values beside their labels.
std::string lay_out_page(std::vector<PlacedWord> words);

}  // namespace sfi
