// Reads a PDF through poppler's pdftotext.
#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <pugixml.hpp>
#include <sstream>

#include "common/child_process.h"
#include "common/utf8.h"
#include "documents/formats.h"
#include "documents/pdf_layout.h"
#include "documents/text_writer.h"

namespace sfi {
namespace {

// The file is the tools' standard input, so its name never reaches a command line.
constexpr const char* kPdfInput = "/proc/self/fd/0";
// A scanned page may still have this much text, as stamps or a page number.
constexpr size_t kMostStampBytes = 240;
// With no more text than this, a large picture may be what the page is about.
constexpr size_t kMostCaptionBytes = 600;

struct PdfPage {
  std::string text;
  double area = 0;           // in square points
  double picture_share = 0;  // of the area; measured only if the page has little text

  bool is_scan() const { return text.size() <= kMostStampBytes && picture_share > 0.5; }
  bool rests_on_picture() const { return text.size() <= kMostCaptionBytes && picture_share > 0.15; }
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
    const double area = page.attribute("width").as_double() * page.attribute("height").as_double();
    // For a page that it cannot find, poppler repeats the words of the one before.
    if (area <= 0)
      refuse("{} is damaged at page {}: get it again, or print it to a new PDF", name,
             pages.size() + 1);
    pages.push_back({lay_out_page(std::move(words)), area});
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

void measure_pictures(std::vector<PdfPage>& pages, std::string_view bytes,
                      const std::string& name) {
  if (std::ranges::all_of(pages,
                          [](const PdfPage& page) { return page.text.size() > kMostCaptionBytes; }))
    return;
  std::istringstream table(run_poppler({"pdfimages", "-list", kPdfInput}, bytes, name));
  for (std::string line; std::getline(table, line);) {
    // page, num, type, width, height, ..., x-ppi, y-ppi, size, ratio
    std::istringstream row(line);
    const std::vector<std::string> cells{std::istream_iterator<std::string>(row), {}};
    const auto number = [&](size_t at) { return std::strtod(cells[at].c_str(), nullptr); };
    if (cells.size() < 12 || number(0) < 1 || number(0) > static_cast<double>(pages.size()))
      continue;
    PdfPage& page = pages[static_cast<size_t>(number(0)) - 1];
    const double dots = number(cells.size() - 4) * number(cells.size() - 3);  // in a square inch
    page.picture_share += 72 * 72 * number(3) * number(4) / std::max(dots, 1.0) / page.area;
  }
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
  measure_pictures(pages, bytes, name);
  Document document{.format = "pdf"};
  std::vector<size_t> unread, pictured;
  for (size_t number = 1; number <= pages.size(); ++number) {
    const PdfPage& page = pages[number - 1];
    const bool is_garbled =
        count_matching(page.text, is_unknown_glyph) > count_chars(page.text) / 4;
    document.text += fmt::format("[page {}]\n{}", number, is_garbled ? "" : as_typed(page.text));
    if (page.text.empty() || is_garbled || page.is_scan()) {
      unread.push_back(number);
      document.text += "[this page is blank, or could not be read]\n";
    } else if (page.rests_on_picture()) {
      pictured.push_back(number);
      document.text += picture_mark("") + "\n";
    }
    document.text += '\n';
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
  if (!pictured.empty()) {
    document.warnings.push_back(
        fmt::format("{} has a large picture and little text on {}. If that picture shows text, run "
                    "OCR on the file first",
                    name, list_pages(pictured)));
  }
  return document;
}

}  // namespace sfi
