// The protocols in which clients ask for text. All of them become one Request and one Answer.
#pragma once

#include "coordinator/api/answers/answer.h"
#include "coordinator/http/http.h"

namespace sfi {

// Writes one answer as server-sent events. Each call returns the text to send, which may be empty.
class EventWriter {
 public:
  virtual ~EventWriter() = default;
  virtual std::string on_delta(const Answer& answer, int64_t index, const Delta& delta) = 0;
  // Called when nothing has been sent for a while, so that the client does not time out.
  virtual std::string keep_alive(const Answer& answer) = 0;
  // Called last, whether or not the answer is complete.
  virtual std::string on_end(const Answer& answer) = 0;
};

// A file NAME_dialect.cpp in this folder defines `const Dialect& NAME_dialect()`. The build finds
// it, and its path then works as a route.
class Dialect {
 public:
  struct Facts {
    const char* path;
    const char* prompt_field;  // the field that errors about the prompt's length name
    const char* id_prefix;
    int64_t logprob_bytes;  // the rough size of one log-probability in a reply
  };

  explicit Dialect(const Facts& given) : facts(given) {}
  virtual ~Dialect() = default;

  // Throws InputError for a field that would change the answer and is not supported.
  virtual Request read(const RequestBody& body, const ServedModel& model) const = 0;
  virtual std::unique_ptr<EventWriter> events(const Request& request) const = 0;
  // The JSON reply to a complete answer that was not streamed.
  virtual std::string whole(const Answer& answer) const = 0;
  // Converts an error of this route from OpenAI's shape to the dialect's own.
  virtual HttpResponse error(HttpResponse response) const { return response; }

  const Facts facts;
};

const Dialect& chat_dialect();
const Dialect& completions_dialect();
const Dialect& messages_dialect();
const Dialect& responses_dialect();
// coordinator/CMakeLists.txt generates this function's definition.
std::vector<const Dialect*> all_dialects();

}  // namespace sfi
