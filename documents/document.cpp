#include "documents/document.h"

#include <algorithm>
#include <array>

#include "common/utf8.h"
#include "documents/converter.h"
#include "documents/formats.h"

namespace sfi {
namespace {

constexpr std::string_view kZipMark = "PK\x03\x04";
constexpr std::string_view kOldOfficeMark = "\xD0\xCF\x11\xE0";

struct OtherFormat {
  std::string_view extensions;  // each has a space on both sides
  const char* kind;
  const char* remedy;
};

constexpr auto kOtherFormats = std::to_array<OtherFormat>(
    {{" .doc .odt .fodt .pages .wpd ", "a word processor's file", "save it as .docx or PDF"},
     {" .xls .xlsx .xlsm .xlsb .ods .numbers ", "a spreadsheet", "save each sheet as CSV"},
     {" .ppt .pptx .pptm .pps .ppsx .odp ", "a presentation", "save it as PDF"},
     {" .epub .mobi .djvu .xps .oxps .msg ", "a document", "save it as PDF or plain text"},
     {" .mht .mhtml .webarchive ", "a web archive", "save the page as HTML or PDF"}});

std::string extension_of(const std::string& name) {
  return ascii_lower(std::filesystem::path(name).extension().native());
}

bool is_word_extension(const std::string& extension) {
  return is_among(extension, " .docx .docm .dotx .dotm ");
}

const OtherFormat* other_format_of(const std::string& extension) {
  const auto* found = std::ranges::find_if(kOtherFormats, [&](const OtherFormat& format) {
    return is_among(extension, format.extensions);
  });
  return found == kOtherFormats.end() ? nullptr : found;
}

// Source code may start as HTML does, so the contents decide only for a file with no extension.
bool is_html(std::string_view bytes, const std::string& extension, const std::string& media_type) {
  if (is_among(extension, " .html .htm .xhtml ") || media_type.starts_with("text/html"))
    return true;
  const size_t first = std::min(bytes.find_first_not_of("\xEF\xBB\xBF \t\r\n"), bytes.size());
  const std::string start = ascii_lower(bytes.substr(first, 16));
  return extension.empty() && (start.starts_with("<!doctype html") || start.starts_with("<html"));
}

// Nothing for plain text, and for what cannot be read.
std::optional<Format> format_of(std::string_view bytes, const std::string& name,
                                const DocumentOptions& options) {
  const std::string extension = extension_of(name);
  if (bytes.starts_with("%PDF-") || extension == ".pdf") return Format::pdf;
  if (bytes.starts_with(kZipMark)) {
    // Other archives may hold a Word file, and so its parts' names.
    const bool is_other =
        extension == ".zip" || (extension != ".doc" && other_format_of(extension) != nullptr);
    const bool is_word = is_word_extension(extension) ||
                         (!is_other && bytes.find("word/document") != std::string_view::npos);
    return is_word ? std::optional(Format::docx) : std::nullopt;
  }
  if (!options.keeps_html && is_html(bytes, extension, options.media_type)) return Format::html;
  return std::nullopt;
}

// Some of these formats are made of text, and would otherwise be read with all their markup.
void refuse_other_formats(std::string_view bytes, const std::string& name) {
  const std::string extension = extension_of(name);
  if (bytes.starts_with("{\\rtf")) refuse("{} is RTF: save it as .docx or PDF", name);
  if (bytes.substr(0, 256).find("<?mso-application") != std::string_view::npos)
    refuse("{} is in Office's flat XML format: save it as .docx or PDF", name);
  if (is_word_extension(extension)) {
    // Word puts an encrypted document in the container of its older format.
    if (bytes.starts_with(kOldOfficeMark))
      refuse("{} is encrypted, or is an old .doc file: save it as .docx with no password", name);
    refuse("{} is damaged, or is not a Word file: open it, and save it again as .docx", name);
  }
}

Document read_plain_text(std::string_view bytes, const std::string& name,
                         const Encoding& encoding) {
  const std::string extension = extension_of(name);
  const OtherFormat* other = other_format_of(extension);
  const auto refuse_as_other = [&] {
    if (other != nullptr)
      refuse("{} is {} in a format that cannot be read: {}", name, other->kind, other->remedy);
  };
  if (is_among(extension, " .fodt .mht .mhtml ")) refuse_as_other();
  try {
    auto [text, used] = decode_text(bytes, name, encoding);
    // Web applications export HTML under the extensions of Word and Excel.
    const size_t first = std::min(text.find_first_not_of(" \t\n"), text.size());
    if (text[first] == '<' || text.substr(first, 16).starts_with("MIME-Version:"))
      refuse_as_other();
    return {std::move(text), "text", std::move(used)};
  } catch (const NotText&) {
    refuse_as_other();
    throw;
  }
}

}  // namespace

bool needs_converter(std::string_view bytes, const std::string& name,
                     const DocumentOptions& options) {
  return format_of(bytes, name, options).has_value();
}

bool has_document_extension(const std::string& name) {
  const std::string extension = extension_of(name);
  return extension == ".pdf" || is_word_extension(extension) || is_html("", extension, "") ||
         other_format_of(extension) != nullptr;
}

Document read_document(std::string_view bytes, const std::string& name,
                       const DocumentOptions& options) {
  if (const std::optional<Format> format = format_of(bytes, name, options))
    return convert_in_child(*format, bytes, name, options);
  refuse_other_formats(bytes, name);
  return read_plain_text(bytes, name, options.encoding);
}

void append_document(std::string& prompt, std::string_view name, std::string_view text) {
  while (text.ends_with('\n')) text.remove_suffix(1);
  prompt.append(repair_utf8(name)).append(":\n").append(text).append("\n\n");
}

}  // namespace sfi
