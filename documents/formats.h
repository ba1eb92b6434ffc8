// The readers that the converter's process runs. Each throws InputError with `name` and the remedy,
// or std::bad_alloc.
#pragma once

#include "documents/document.h"

namespace sfi {

// The most that a file may grow to on its way to text: a docx unzipped, or a PDF's list of words.
inline constexpr int64_t kMaxExpandedBytes = 512 * kMiB;

// Whether `word` is in `list`, where each word has a space on both sides.
inline bool is_among(std::string_view word, std::string_view list) {
  return !word.empty() && list.find(fmt::format(" {} ", word)) != std::string_view::npos;
}

Document read_pdf(std::string_view bytes, const std::string& name);
Document read_docx(std::string_view bytes, const std::string& name);
// The charset that the page declares is used unless `encoding` names one.
Document read_html(std::string_view bytes, const std::string& name, const Encoding& encoding);

}  // namespace sfi
