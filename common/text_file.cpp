#include "common/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "common/files.h"
#include "common/log.h"
#include "common/utf8.h"

namespace sfi {
namespace {

using std::string_view_literals::operator""sv;

constexpr std::string_view kWindows1252 = "Windows-1252";

struct Signature {
  std::string_view bytes;
  const char* name;
};

// UTF-32LE's mark starts with UTF-16LE's, so it comes first.
constexpr auto kByteOrderMarks = std::to_array<Signature>({{"\xEF\xBB\xBF", "UTF-8"},
                                                           {"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                                           {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                                           {"\xFF\xFE", "UTF-16LE"},
                                                           {"\xFE\xFF", "UTF-16BE"}});

constexpr auto kBinaryFormats = std::to_array<Signature>(
    {{"%PDF-", "a PDF: extract its text first, for example with pdftotext"},
     {"PK\x03\x04", "a zip archive or an Office file: save it as plain text"},
     {"\xD0\xCF\x11\xE0", "an Office file: save it as plain text"},
     {"\x89PNG", "an image, and the model reads only text: run OCR on it first"},
     {"\xFF\xD8\xFF", "an image, and the model reads only text: run OCR on it first"},
     {"\x1F\x8B", "compressed: unpack it with gunzip"}});

std::optional<std::string> convert(std::string_view bytes, const char* encoding) {
  iconv_t handle = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(handle) == -1) return std::nullopt;
  const std::unique_ptr<void, int (*)(iconv_t)> closer(handle, ::iconv_close);
  std::string text;
  std::array<char, 16 * kKiB> block{};
  char* in = const_cast<char*>(bytes.data());  // iconv does not write to it
  for (size_t in_left = bytes.size(); in_left > 0;) {
    char* out = block.data();
    size_t out_left = block.size();
    if (::iconv(handle, &in, &in_left, &out, &out_left) == SIZE_MAX && errno != E2BIG) {
      return std::nullopt;
    }
    text.append(block.data(), out);
  }
  return text;
}

// Text holds no NUL, and few control characters but those of layout and colour.
bool looks_binary(std::string_view bytes) {
  const auto is_odd = [](unsigned char c) {
    return c < 0x20 && (c < '\b' || c > '\r') && c != 0x1B;
  };
  return bytes.find('\0') != std::string_view::npos ||
         std::ranges::count_if(bytes, is_odd) > std::ssize(bytes) / 20 + 1;
}

// Without a mark, UTF-16 shows in Latin text as a zero in every other byte.
const char* guess_utf16(std::string_view bytes) {
  std::array<size_t, 2> zeros{};
  for (size_t i = 0; i < bytes.size(); ++i) zeros[i % 2] += size_t{bytes[i] == '\0'};
  if (std::max(zeros[0], zeros[1]) <= bytes.size() / 4) return nullptr;
  return zeros[1] > zeros[0] ? "UTF-16LE" : "UTF-16BE";
}

// Western text has an accent here and there. Other scripts, in their own code pages, are nearly all
// high bytes; and UTF-8 with a flaw still has more whole characters than bad bytes.
bool may_be_windows_1252(std::string_view bytes) {
  int64_t high_run = 0;
  int64_t in_long_runs = 0;
  int64_t high = 0;
  for (const unsigned char c : bytes) {
    high_run = c >= 0x80 ? high_run + 1 : 0;
    high += int{c >= 0x80};
    in_long_runs += int{high_run >= 3};
  }
  int64_t whole = 0;
  int64_t bad = 0;
  for (std::string_view rest = bytes; !rest.empty();) {
    const Utf8Char c = first_char(rest);
    (c.state == Utf8Char::State::valid ? whole : bad) += int{c.code >= 0x80};
    rest.remove_prefix(c.size);
  }
  return in_long_runs <= high / 5 + 1 && whole < bad;
}

DecodedText to_utf8(std::string_view bytes, const std::string& name) {
  for (const auto& [mark, encoding] : kByteOrderMarks) {
    if (!bytes.starts_with(mark)) continue;
    if (auto text = convert(bytes.substr(mark.size()), encoding))
      return {*std::move(text), encoding};
    throw NotText(fmt::format("{} starts as {} but is binary or damaged: save it again as UTF-8",
                              name, encoding));
  }
  if (const char* encoding = guess_utf16(bytes)) {
    if (auto text = convert(bytes, encoding)) return {*std::move(text), encoding};
  }
  if (looks_binary(bytes) || is_utf8(bytes)) return {std::string(bytes), "UTF-8"};
  if (may_be_windows_1252(bytes)) {
    if (auto text = convert(bytes, "WINDOWS-1252")) return {*std::move(text), kWindows1252};
  }
  refuse(
      "{} is not valid UTF-8, UTF-16 or Windows-1252: convert it, for example with `iconv -f "
      "ENCODING -t UTF-8`",
      name);
}

// Files that were joined have a byte order mark in the middle too.
std::string with_plain_line_ends(std::string_view text) {
  constexpr std::string_view kMark = kByteOrderMarks[0].bytes;
  std::string plain;
  plain.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == kMark[0] && text.substr(i).starts_with(kMark)) {
      i += kMark.size() - 1;
    } else if (text[i] != '\r') {
      plain += text[i];
    } else if (i + 1 == text.size() || text[i + 1] != '\n') {
      plain += '\n';
    }
  }
  return plain;
}

}  // namespace

DecodedText decode_quietly(std::string_view bytes, const std::string& name) {
  for (const auto& [signature, description] : kBinaryFormats) {
    if (bytes.starts_with(signature)) throw NotText(fmt::format("{} is {}", name, description));
  }
  const auto [text, encoding] = to_utf8(bytes, name);
  if (looks_binary(text)) {
    throw NotText(name + " is binary, or UTF-16 without a byte order mark: save it as UTF-8 text");
  }
  return {with_plain_line_ends(text), encoding};
}

std::string decode_text(std::string_view bytes, const std::string& name) {
  DecodedText decoded = decode_quietly(bytes, name);
  if (decoded.encoding == kWindows1252)
    log_info("{} is not UTF-8: reading it as {}", name, kWindows1252);
  return std::move(decoded.text);
}

std::string read_text_file(const std::filesystem::path& path) {
  return decode_text(read_file(path, kMaxTextBytes), path.string());
}

void append_document(std::string& prompt, std::string_view name, std::string_view text) {
  while (text.ends_with('\n')) text.remove_suffix(1);
  prompt.append(repair_utf8(name)).append(":\n").append(text).append("\n\n");
}

}  // namespace sfi
