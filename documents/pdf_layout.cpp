#include "documents/pdf_layout.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "common/utf8.h"

namespace sfi {
namespace {

// Distances are in heights of a word.
constexpr double kLeastSpace = 0.1, kLeastCellGap = 1, kMostLeading = 0.6;
constexpr size_t kMostCellLines = 8;  // more make a column of the page
constexpr size_t kMostSearchedLines = 200;

// Words side by side with no wide gap: a line of a paragraph, or of a table's cell.
using Phrase = PlacedWord;

bool are_level(const PlacedWord& a, const PlacedWord& b) {
  return std::min(a.bottom, b.bottom) - std::max(a.top, b.top) >
         std::min(a.height(), b.height()) / 2;
}

// Some programs make bold text by drawing it twice.
bool is_overprint(const PlacedWord& a, const PlacedWord& b) {
  return a.text == b.text && are_level(a, b) && std::abs(a.left - b.left) < (a.right - a.left) / 4;
}

// Without a mark, a footnote's number would become a digit of the amount before it.
bool is_raised(const PlacedWord& word, const PlacedWord& before) {
  const double size = word.height() / before.height();  // the rest of a drop cap's word is smaller
  return size > 0.45 && size < 0.85 && word.bottom < before.bottom - 0.25 * before.height();
}

// Shorter words may be taller than wide when they stand upright.
bool is_long(const PlacedWord& word) { return count_chars(word.text) >= 4; }

bool is_sideways(const PlacedWord& word) {
  return word.height() > 1.5 * (word.right - word.left) && is_long(word);
}

// A wide table is often printed sideways. The order of its words shows which way it runs.
void turn_upright(std::vector<PlacedWord>& words) {
  if (2 * std::ranges::count_if(words, is_sideways) <= std::ranges::count_if(words, is_long))
    return;
  int64_t downwards = 0;
  for (size_t i = 1; i < words.size(); ++i) {
    if (std::abs(words[i].left - words[i - 1].left) < 1)
      downwards += words[i].top > words[i - 1].top ? 1 : -1;
  }
  for (PlacedWord& w : words) {
    w = downwards > 0 ? PlacedWord{std::move(w.text), w.top, -w.right, w.bottom, -w.left}
                      : PlacedWord{std::move(w.text), -w.bottom, w.left, -w.top, w.right};
  }
}

// The height by which to judge the gap between two words, of which one may be a large initial.
double height_between(const PlacedWord& a, const PlacedWord& b) {
  const auto size = [](const PlacedWord& w) {
    return is_sideways(w) ? w.right - w.left : w.height();
  };
  return std::min(std::max(size(a), size(b)), 2 * std::min(size(a), size(b)));
}

std::vector<Phrase> phrases_of(std::span<const PlacedWord> words) {
  constexpr size_t kMostRepeated = 32;
  std::vector<Phrase> phrases;
  for (size_t i = 0, previous = 0; i < words.size(); ++i) {
    const PlacedWord& word = words[i];
    if (std::ranges::any_of(words.first(i).last(std::min(i, kMostRepeated)),
                            [&](const PlacedWord& each) { return is_overprint(each, word); }))
      continue;
    const PlacedWord& before = words[std::exchange(previous, i)];
    Phrase* last = phrases.empty() ? nullptr : &phrases.back();
    const double gap =
        last == nullptr ? 0 : (word.left - last->right) / height_between(before, word);
    if (last == nullptr || !are_level(*last, word) || !(std::abs(gap) < kLeastCellGap)) {
      phrases.push_back(word);
      continue;
    }
    if (gap >= kLeastSpace || last->height() < 0.85 * word.height()) last->text += ' ';
    if (gap < kLeastSpace && is_raised(word, before)) last->text += '^';
    last->text += word.text;
    last->right = std::max(last->right, word.right);
    if (word.height() > last->height()) {
      last->top = word.top;
      last->bottom = word.bottom;
    }
  }
  return phrases;
}

// A line of the text. A table's row has a phrase for each cell, whose box covers the cell's lines.
using Line = std::vector<Phrase>;

void extend_cell(Phrase& cell, const Phrase& next_line) {
  cell.text += ' ' + next_line.text;
  cell.left = std::min(cell.left, next_line.left);
  cell.right = std::max(cell.right, next_line.right);
  cell.bottom = next_line.bottom;
}

bool lies_just_below(const Phrase& phrase, const Phrase& above) {
  return std::abs(phrase.top - above.bottom) < kMostLeading * phrase.height() &&
         phrase.left < above.right && phrase.right > above.left;
}

// Takes a phrase that goes on with the last cell, or starts the next one.
bool join_row(Line& row, const Phrase& phrase) {
  const Phrase& last = row.back();
  if (are_level(last, phrase) && phrase.left >= last.right) {
    row.push_back(phrase);
    return true;
  }
  if (row.size() == 1 || !lies_just_below(phrase, last) || phrase.left < row.end()[-2].right)
    return false;
  extend_cell(row.back(), phrase);
  return true;
}

// A phrase up and to the right shows that the last few lines were a row's first cell.
bool fold_first_cell(std::vector<Line>& lines, const Phrase& phrase) {
  if (phrase.bottom > lines.back().front().bottom) return false;
  for (size_t count = 1; count <= std::min(lines.size(), kMostCellLines); ++count) {
    const size_t first = lines.size() - count;
    const Phrase& start = lines[first].front();
    if (lines[first].size() > 1 || start.right > phrase.left) return false;
    if (first + 1 < lines.size() && !lies_just_below(lines[first + 1].front(), start)) return false;
    if (start.top > phrase.top + phrase.height() / 2) continue;
    for (const Line& line : std::span(lines).subspan(first + 1))
      extend_cell(lines[first].front(), line.front());
    lines.resize(first + 1);
    lines.back().push_back(phrase);
    return true;
  }
  return false;
}

// The label, such as "Name:" or "By ____", that is the nearest text to the left of `value`.
Phrase* label_of(const Phrase& value, std::span<Line> lines) {
  Phrase* nearest = nullptr;
  for (Line& line : lines.last(std::min(lines.size(), kMostSearchedLines))) {
    for (Phrase& each : line) {
      if (are_level(each, value) && each.left < value.left + value.height() / 2 &&
          (nearest == nullptr || each.left > nearest->left))
        nearest = &each;
    }
  }
  const bool is_label = nearest != nullptr && (nearest->text.ends_with(':') ||
                                               nearest->text.find("___") != std::string::npos);
  return is_label ? nearest : nullptr;
}

// What is typed or signed into a form is drawn after all the rest. A column's last line may also be
// level with a colon, but it lies just below other text.
void move_form_values(std::vector<Line>& lines) {
  const auto has_labels = [&](size_t index, size_t num_before) {
    return std::ranges::all_of(lines[index], [&](const Phrase& value) {
      return label_of(value, std::span(lines).first(num_before)) != nullptr;
    });
  };
  size_t first = lines.size();
  while (first > 1 && has_labels(first - 1, first - 1)) --first;
  if (first == lines.size() || lies_just_below(lines[first].front(), lines[first - 1].front()))
    return;
  std::vector<std::pair<Phrase*, std::string>> moves;
  for (const Line& line : std::span(lines).subspan(first)) {
    for (const Phrase& value : line)
      moves.emplace_back(label_of(value, std::span(lines).first(first)), value.text);
  }
  if (std::ranges::any_of(moves, [](const auto& move) { return move.first == nullptr; })) return;
  for (const auto& [label, text] : moves) label->text += ' ' + text;
  lines.resize(first);
}

}  // namespace

std::string lay_out_page(std::vector<PlacedWord> words) {
  turn_upright(words);
  std::vector<Line> lines;
  for (const Phrase& phrase : phrases_of(words)) {
    const bool has_row = !lines.empty() && lines.back().size() > 1;
    if (lines.empty() ||
        !((!has_row && fold_first_cell(lines, phrase)) || join_row(lines.back(), phrase)))
      lines.push_back({phrase});
  }
  move_form_values(lines);
  std::string text;
  for (const Line& line : lines) {
    for (const Phrase& cell : line) text.append(cell.text).append("\t");
    text.back() = '\n';
  }
  return text;
}

}  // namespace sfi
