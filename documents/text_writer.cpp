#include "documents/text_writer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

namespace sfi {

void TextWriter::request(Break kind) {
  if (!follows_label_) pending_ = std::max(pending_, kind);
}

void TextWriter::add(std::string_view text) {
  constexpr std::array kBreaks{"", " ", "\n", "\n\n"};
  if (text.empty()) return;
  const Break kind = std::exchange(pending_, Break::none);
  if (!text_.empty()) text_ += kBreaks.at(static_cast<size_t>(kind));
  text_ += text;
  follows_label_ = false;
}

void TextWriter::add_label(std::string_view label) {
  if (label.empty()) return;
  end_label();
  end_line();
  add(label);
  add_space();
  follows_label_ = true;
}

void TextWriter::add_row(std::vector<std::string> cells) {
  constexpr size_t kLongCellBytes = 2000;
  if (std::ranges::all_of(cells, &std::string::empty)) return;
  const auto holds_layout = [&](const std::string& cell) {
    return cell.find('\n') != std::string::npos &&
           (cells.size() == 1 || cell.size() > kLongCellBytes || cell.starts_with("| ") ||
            cell.find("\n| ") != std::string::npos);
  };
  if (std::ranges::any_of(cells, holds_layout)) {
    for (const std::string& cell : cells) {
      end_paragraph();
      add(cell);
    }
    end_paragraph();
    return;
  }
  for (std::string& cell : cells) {
    const auto repeats =
        std::ranges::unique(cell, [](char a, char b) { return a == '\n' && b == a; });
    cell.erase(repeats.begin(), repeats.end());
    std::ranges::replace(cell, '\n', ' ');
  }
  end_line();
  add(fmt::format("| {} |", fmt::join(cells, " | ")));
  end_line();
}

std::string TextWriter::take() { return std::exchange(*this, {}).text_; }

std::string picture_mark(std::string_view description) {
  return description.empty() ? "[picture]" : fmt::format("[picture: {}]", description);
}

}  // namespace sfi
