// What OpenAI's chat and completions protocols share.
#pragma once

#include "coordinator/api/dialects/dialect.h"

namespace sfi {

class OpenAiDialect : public Dialect {
 public:
  using Dialect::Dialect;

  std::unique_ptr<EventWriter> events(const Request& request) const override;
  std::string whole(const Answer& answer) const override;

 protected:
  // Chunks are the parts of a stream. A choice's first chunk is its `opening`.
  enum class Part : uint8_t { whole, opening, chunk };

  virtual const char* object_name(Part part) const = 0;
  virtual void add_content(const Delta& delta, Part part, Json& choice) const = 0;
  virtual Json logprobs(std::span<const ScoredToken> scores, const Tokenizer& tokenizer) const = 0;

  // Spells a token that is not valid UTF-8 as OpenAI does, such as "bytes:\xe2\x80".
  static std::string token_text(std::string_view bytes);
  // JSON has no infinity, and this is OpenAI's stand-in.
  static float finite(float logprob) { return logprob > -9999 ? logprob : -9999; }

 private:
  class Chunks;

  Json envelope(const Answer& answer, Part part) const;
  void append_choice(const Answer& answer, int64_t index, const Delta& delta, Part part,
                     std::string& text) const;
  void append_logprobs(const Answer& answer, std::span<const ScoredToken> scores,
                       std::string& text) const;
};

// Adds a delta's reasoning and tool calls to a chat message, if it has any.
void add_chat_parts(const Delta& delta, bool with_indexes, Json& message);

}  // namespace sfi
