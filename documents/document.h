// From a user's file, whatever its format, to the text that the model reads.
#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "common/text_file.h"

namespace sfi {

inline constexpr int64_t kDefaultConvertSeconds = 60;
inline constexpr size_t kMostFileNameBytes = 4096;

struct Document {
  std::string text;
  std::string format;                 // text, pdf, docx or html
  std::string encoding;               // of the original bytes, for text and HTML
  std::vector<std::string> warnings;  // sentences that name the file, on what is not in `text`
};

struct DocumentOptions {
  Encoding encoding;
  std::string media_type;   // if the sender gave one
  bool keeps_html = false;  // reads HTML as plain text, with its markup
  int64_t max_seconds = kDefaultConvertSeconds;
  std::stop_token stop;  // ends a conversion early
};

// Whether reading the file starts a converter, which may take up to `max_seconds`.
bool needs_converter(std::string_view bytes, const std::string& name,
                     const DocumentOptions& options);

// Whether the name is that of a document, in a format that can be read or in another.
bool has_document_extension(const std::string& name);

// Throws NotText for a binary file that is no document, PeerError if the converter could not run,
// and otherwise InputError, with the file's name and the remedy.
Document read_document(std::string_view bytes, const std::string& name,
                       const DocumentOptions& options = {});

// Appends a file to a prompt: its name, its text and a blank line.
void append_document(std::string& prompt, std::string_view name, std::string_view text);

}  // namespace sfi
