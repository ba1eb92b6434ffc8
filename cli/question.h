// What `sfi run` and `sfi submit` ask, as a request to the API.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/documents.h"
#include "coordinator/api/dialects/dialect.h"

namespace sfi {

struct Question {
  FileChoice files;
  std::optional<std::string> prompt;
  std::optional<std::string> system;
  bool raw = false;  // no chat template
  std::optional<int64_t> max_tokens;
  std::map<std::string, double> numbers;  // sampling fields, by their names in the API
  std::optional<int64_t> seed;
  std::vector<std::string> stops;
  bool ignore_eos = false;
  std::optional<std::string> cache_salt;
  std::optional<std::string> template_variables;  // JSON
  std::optional<std::string> sfi_options;         // JSON

  // `message` is what compose_message made of the files and the prompt.
  Json body(bool is_chat, const std::string& message) const;
};

// Writes an answer, and only that, to standard output. A terminal also shows the reasoning.
class AnswerPrinter {
 public:
  void print(std::string_view text, std::string_view reasoning = {});
  // Throws InputError if any of it could not be written.
  void finish();
  bool has_failed() const { return write_error_.has_value(); }

 private:
  bool is_reasoning_ = false;
  std::optional<std::string> write_error_;
};

// Logs a reply's speeds and steps.
void log_summary(const JsonField& reply);

}  // namespace sfi
