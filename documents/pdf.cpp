// Reads a PDF through poppler's pdftotext.
#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <pugixml.hpp>
#include <set>
#include <sstream>

#include "common/child_process.h"
#include "common/utf8.h"
#include "documents/formats.h"
#include "documents/pdf_layout.h"

namespace sfi {
namespace {

// The file is the tools' standard input, so its name never reaches a command line.
constexpr const char* kPdfInput = "/proc/self/fd/0";
// A scanned page may still have this much text, as a stamp or a page number.
constexpr size_t kMostStampBytes = 120;

struct PdfPage {
  std::string text;
  double area = 0;  // in square points
};

// poppler goes on past damage. Its errors that give an offset are those that lose text.
void check_poppler(const ChildResult& tool, const std::string& name) {
  constexpr int kNotPermitted = 3;
  const auto says = [&](std::string_view words) {
    return tool.errors.find(words) != std::string::npos;
  };
  if (tool.exit_code == kCouldNotStart) {
    refuse("{} is a PDF, and poppler's tools could not run ({}): install poppler-utils", name,
           excerpt(tool.errors));
  }
  if (says("Incorrect password") || tool.exit_code == kNotPermitted)
    refuse("{} is encrypted: save a copy with no password, as `qpdf --decrypt` does", name);
  if (says("Missing language pack"))
    refuse("{} needs poppler's character maps: install poppler-data", name);
  if (std::ssize(tool.output) >= kMaxExpandedBytes || says("Out of memory") || says("bad_alloc"))
    refuse("{} is too large to convert: split it", name);
  if (!tool.succeeded() || says("Syntax Error (")) {
    refuse("{} is damaged, or is not a PDF ({}): get it again, or print it to a new PDF", name,
           excerpt(tool.errors.substr(0, tool.errors.find('\n'))));
  }
}

std::string run_poppler(const std::vector<std::string>& words, std::string_view bytes,
                        const std::string& name) {
  ChildResult tool = run_child(words, {bytes, kMaxExpandedBytes});
  check_poppler(tool, name);
  return std::move(tool.output);
}

std::vector<PdfPage> read_pages(std::string_view bytes, const std::string& name) {
  std::string listing = run_poppler({"pdftotext", "-raw", "-bbox", kPdfInput, "-"}, bytes, name);
  pugi::xml_document parsed;
  const pugi::xml_parse_status status =
      parsed.load_buffer_inplace(listing.data(), listing.size()).status;
  if (status == pugi::status_out_of_memory) throw std::bad_alloc();
  if (status != pugi::status_ok) refuse("{} is damaged: print it to a new PDF", name);
  std::vector<PdfPage> pages;
  for (const pugi::xml_node page : parsed.first_element_by_path("html/body/doc").children()) {
    std::vector<PlacedWord> words;
    for (const pugi::xml_node word : page.children()) {
      const auto edge = [&](const char* key) { return word.attribute(key).as_double(); };
      if (!word.text().empty())
        words.push_back(
            {word.text().get(), edge("xMin"), edge("yMin"), edge("xMax"), edge("yMax")});
    }
    pages.push_back({lay_out_page(words),
                     page.attribute("width").as_double() * page.attribute("height").as_double()});
  }
  return pages;
}

int64_t count_matching(std::string_view text, const auto& test) {
  int64_t count = 0;
  for (Utf8Char each{}; !text.empty(); text.remove_prefix(each.size)) {
    each = first_char(text);
    count += test(each.code) ? 1 : 0;
  }
  return count;
}

bool runs_right_to_left(const PdfPage& page) {
  return count_matching(page.text, [](char32_t code) {
           const auto kind = ::utf8proc_get_property(static_cast<int32_t>(code))->bidi_class;
           return kind == UTF8PROC_BIDI_CLASS_R || kind == UTF8PROC_BIDI_CLASS_AL;
         }) > 0;
}

// The list of words spells Hebrew and Arabic backwards, so such pages take poppler's own layout.
void mend_right_to_left(std::vector<PdfPage>& pages, std::string_view bytes,
                        const std::string& name) {
  if (std::ranges::none_of(pages, runs_right_to_left)) return;
  std::istringstream laid_out(run_poppler({"pdftotext", kPdfInput, "-"}, bytes, name));
  for (PdfPage& page : pages) {
    std::string text;
    if (std::getline(laid_out, text, '\f') && runs_right_to_left(page)) page.text = std::move(text);
  }
}

// A font that does not say which characters it draws gives control or private codes.
bool is_unknown_glyph(char32_t code) {
  const utf8proc_category_t kind = ::utf8proc_category(static_cast<int32_t>(code));
  return code == U'\uFFFD' || kind == UTF8PROC_CATEGORY_CO ||
         (kind == UTF8PROC_CATEGORY_CC && code != '\n' && code != '\t');
}

std::string normalized(const std::string& text,
                       utf8proc_uint8_t* (*form)(const utf8proc_uint8_t*)) {
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> result(
      form(reinterpret_cast<const utf8proc_uint8_t*>(text.c_str())), std::free);
  if (!result) throw std::bad_alloc();
  return reinterpret_cast<const char*>(result.get());
}

// Fonts give ligatures, and Chinese radicals for the characters that look the same. Only those are
// spelled out, since full NFKC would also turn 10² into 102.
std::string as_typed(std::string_view text) {
  std::string typed;
  for (Utf8Char each{}; !text.empty(); text.remove_prefix(each.size)) {
    each = first_char(text);
    std::string own;
    append_char(own, is_unknown_glyph(each.code) ? U'\uFFFD' : each.code);
    const bool is_variant = (each.code >= 0xFB00 && each.code <= 0xFEFC) ||
                            (each.code >= 0x2E80 && each.code <= 0x2FDF);
    const bool is_wide_sign = each.code >= 0xFE00 && each.code < 0xFE70;
    typed += is_variant && !is_wide_sign ? normalized(own, ::utf8proc_NFKC) : own;
  }
  return normalized(typed, ::utf8proc_NFC);
}

// The numbers of pages that are mostly pictures, and have no more text than a stamp.
std::set<size_t> find_scans(const std::vector<PdfPage>& pages, std::string_view bytes,
                            const std::string& name) {
  const auto is_bare = [](const PdfPage& page) { return page.text.size() <= kMostStampBytes; };
  std::set<size_t> scans;
  if (std::ranges::none_of(pages, is_bare)) return scans;
  std::vector<double> covered(pages.size());
  std::istringstream table(run_poppler({"pdfimages", "-list", kPdfInput}, bytes, name));
  for (std::string line; std::getline(table, line);) {
    // page, num, type, width, height, ..., x-ppi, y-ppi, size, ratio
    std::istringstream row(line);
    const std::vector<std::string> cells{std::istream_iterator<std::string>(row), {}};
    const auto number = [&](size_t at) { return std::strtod(cells[at].c_str(), nullptr); };
    if (cells.size() < 12 || number(0) < 1 || number(0) > static_cast<double>(pages.size()))
      continue;
    const auto index = static_cast<size_t>(number(0)) - 1;
    const double dots = number(cells.size() - 4) * number(cells.size() - 3);  // in a square inch
    covered[index] += 72 * 72 * number(3) * number(4) / std::max(dots, 1.0);
    if (is_bare(pages[index]) && covered[index] > pages[index].area / 2) scans.insert(index + 1);
  }
  return scans;
}

std::string list_pages(const std::vector<size_t>& numbers) {
  constexpr size_t kMostListed = 10;
  const std::span listed = std::span(numbers).first(std::min(numbers.size(), kMostListed));
  return fmt::format("page{} {}{}", numbers.size() > 1 ? "s" : "", fmt::join(listed, ", "),
                     numbers.size() > kMostListed
                         ? fmt::format(" and {} more", numbers.size() - kMostListed)
                         : "");
}

}  // namespace

Document read_pdf(std::string_view bytes, const std::string& name) {
  std::vector<PdfPage> pages = read_pages(bytes, name);
  mend_right_to_left(pages, bytes, name);
  const std::set<size_t> scans = find_scans(pages, bytes, name);
  Document document{.format = "pdf"};
  std::vector<size_t> unread;
  for (size_t number = 1; number <= pages.size(); ++number) {
    const std::string& text = pages[number - 1].text;
    const bool is_garbled = count_matching(text, is_unknown_glyph) > count_chars(text) / 4;
    const bool is_unread = text.empty() || is_garbled || scans.contains(number);
    if (is_unread) unread.push_back(number);
    document.text += fmt::format("[page {}]\n{}{}\n", number, is_garbled ? "" : as_typed(text),
                                 is_unread ? "[this page is blank, or could not be read]\n" : "");
  }
  if (unread.size() == pages.size()) {
    refuse(
        "{} has no text that can be read. If it is a scan, run OCR on it first, as `ocrmypdf` does",
        name);
  }
  if (!unread.empty()) {
    document.warnings.push_back(fmt::format(
        "{} has no text that can be read on {}. Unless that is blank, run OCR on the file first",
        name, list_pages(unread)));
  }
  return document;
}

}  // namespace sfi
