#include "documents/list_numbers.h"

#include <algorithm>
#include <array>
#include <utility>

namespace sfi {
namespace {

std::string roman_number(int64_t number) {
  constexpr std::array kValues{1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1};
  constexpr std::array kSigns{"m",  "cm", "d",  "cd", "c",  "xc", "l",
                              "xl", "x",  "ix", "v",  "iv", "i"};
  std::string text;
  for (size_t i = 0; i < kValues.size(); ++i) {
    for (; number >= kValues.at(i); number -= kValues.at(i)) text += kSigns.at(i);
  }
  return text;
}

std::string letter_number(int64_t number, bool doubles) {
  constexpr int kLetters = 26;
  std::string text;
  while (number > 0) {
    text.insert(0, 1, static_cast<char>('a' + (number - 1) % kLetters));
    number = doubles ? number - kLetters : (number - 1) / kLetters;
  }
  return text;
}

}  // namespace

std::string list_number(int64_t number, NumberStyle style, bool doubles_letters) {
  using enum NumberStyle;
  if (style == decimal || number < 1 || number > 3999) return std::to_string(number);
  std::string text = style == lower_roman || style == upper_roman
                         ? roman_number(number)
                         : letter_number(number, doubles_letters);
  if (style == upper_letter || style == upper_roman)
    std::ranges::transform(text, text.begin(), [](char c) { return static_cast<char>(c - 32); });
  return text;
}

}  // namespace sfi
