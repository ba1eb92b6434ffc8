// Converts a document in a child process. A small file can take any amount of time, memory or stack
// to read, and only a process can be held to limits.
#pragma once

#include "documents/document.h"

namespace sfi {

enum class Format : uint8_t { pdf, docx, html };

// With this as its first argument and one more, the program must call run_converter and exit.
inline constexpr std::string_view kConverterArgument = "--convert-document";
// Takes that last argument, and returns the exit code.
int run_converter(std::string_view order);

// Throws as read_document does.
Document convert_in_child(Format format, std::string_view bytes, const std::string& name,
                          const DocumentOptions& options);

}  // namespace sfi
