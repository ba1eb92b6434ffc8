#include "common/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <memory>

#include "common/files.h"
#include "common/utf8.h"

namespace sfi {
namespace {

using std::string_view_literals::operator""sv;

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
    {{"%PDF-", "a PDF, and plain text is needed here: give it as a file with a question"},
     {"PK\x03\x04", "a zip archive or an Office file: unpack it, or save it as plain text"},
     {"\xD0\xCF\x11\xE0", "an Office file: save it as plain text"},
     {"\x89PNG", "an image, and the model reads only text: run OCR on it first"},
     {"\xFF\xD8\xFF", "an image, and the model reads only text: run OCR on it first"},
     {"\x1F\x8B", "compressed: unpack it with gunzip"}});

struct Converted {
  std::string text;
  size_t num_read;  // input bytes converted; it stops at the first invalid one
};

// Converts to UTF-8. A slash in `encoding` is refused: iconv's //IGNORE would hide invalid input.
Converted convert(std::string_view bytes, const std::string& encoding, const std::string& name) {
  iconv_t handle = ::iconv_open("UTF-8", encoding.c_str());
  const std::unique_ptr<void, int (*)(iconv_t)> closer(
      reinterpret_cast<intptr_t>(handle) == -1 ? nullptr : handle, ::iconv_close);
  if (!closer || encoding.empty() || encoding.find_first_of("/\0"sv) != std::string::npos)
    refuse("the encoding '{}' of {} is not known: `iconv --list` has the names", excerpt(encoding),
           name);
  std::string text;
  std::array<char, 16 * kKiB> block{};
  char* in = const_cast<char*>(bytes.data());  // iconv does not write to it
  size_t in_left = bytes.size();
  // A last call with no input flushes a letter that iconv held back in case an accent followed.
  for (bool is_over = false; !is_over;) {
    char* out = block.data();
    size_t out_left = block.size();
    is_over = in_left == 0;
    is_over |= ::iconv(handle, is_over ? nullptr : &in, &in_left, &out, &out_left) == SIZE_MAX &&
               errno != E2BIG;
    text.append(block.data(), out);
  }
  return {std::move(text), bytes.size() - in_left};
}

// Text in any encoding has no run of four zeros, and few control characters but those of layout and
// colour.
bool looks_binary(std::string_view bytes) {
  const auto is_odd = [](unsigned char c) {
    return c > 0 && c < 0x20 && (c < '\b' || c > '\r') && c != 0x1B;
  };
  return bytes.find("\0\0\0\0"sv) != std::string_view::npos ||
         std::ranges::count_if(bytes, is_odd) > std::ssize(bytes) / 20 + 1;
}

// Turns CRLF and CR into LF, and drops all byte order marks: joined files have them in the middle.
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

DecodedText decode_text(std::string_view bytes, const std::string& name, const Encoding& encoding) {
  const auto starts = [&](const Signature& signature) {
    return bytes.starts_with(signature.bytes);
  };
  if (const auto* format = std::ranges::find_if(kBinaryFormats, starts);
      format != kBinaryFormats.end())
    throw NotText(fmt::format("{} is {}", name, format->name));
  const auto* mark = std::ranges::find_if(kByteOrderMarks, starts);
  const bool is_marked = mark != kByteOrderMarks.end();
  std::string used = is_marked ? mark->name : encoding.name.value_or("UTF-8");
  Converted converted = convert(bytes, used, name);
  // One encoding is named for all the files of a folder, and some of them may be in UTF-8.
  if (!is_marked && converted.text != bytes && is_utf8(bytes) &&
      count_chars(bytes) < std::ssize(bytes) && !looks_binary(bytes)) {
    refuse(
        "{} is UTF-8 text, and would be garbled as {}: name UTF-8 as its encoding, and save any "
        "other files as UTF-8 too",
        name, used);
  }
  // iconv lets code points past Unicode's last through.
  const bool is_unicode = is_utf8(converted.text);
  if (!is_unicode && used == "UTF-8") converted.num_read = valid_utf8_bytes(bytes);
  const bool has_zero = converted.text.find('\0') != std::string::npos;
  if (converted.num_read == bytes.size() && !has_zero && is_unicode &&
      !looks_binary(converted.text))
    return {with_plain_line_ends(converted.text), std::move(used)};
  if (looks_binary(bytes)) throw NotText(name + " is binary: give a text file");
  const size_t offset = has_zero ? bytes.find('\0') : converted.num_read;
  if (is_marked || encoding.option.empty())
    refuse("{} is not valid {} text at byte {}: save it again as UTF-8", name, used, offset);
  refuse(
      "{} is not valid {} text at byte {}: save it as UTF-8, or name its encoding with {}, such as "
      "windows-1252 or utf-16le",
      name, used, offset, encoding.option);
}

std::string read_text_file(const std::filesystem::path& path, const Encoding& encoding) {
  return decode_text(read_file(path, kMaxTextBytes), path.string(), encoding).text;
}

}  // namespace sfi
