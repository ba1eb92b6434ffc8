// Answers in the shapes of OpenAI's two routes.
#pragma once

#include <ctime>
#include <span>

#include "coordinator/api/delta.h"
#include "coordinator/api/request.h"

namespace sfi {

class ReplyFormat {
 public:
  ReplyFormat(const Request& request, const Tokenizer& tokenizer);

  const std::string& id() const { return id_; }

  // A chat's first chunk for a choice `opens` it with the role.
  Json chunk(int64_t index, const Delta& delta, bool opens) const;
  // As text, with the fields of `more` too. A tree of it would take ten times the memory.
  std::string whole(std::span<const Delta> choices, const Json& more) const;

 private:
  Json envelope(const char* chat_object, Json choices) const;
  // Without its log-probabilities.
  Json choice(int64_t index, const Delta& delta) const;
  Json logprobs(std::span<const ScoredToken> scores) const;
  void append_logprobs(std::span<const ScoredToken> scores, std::string& text) const;
  Json completion_logprobs(std::span<const ScoredToken> scores) const;
  Json chat_logprobs(std::span<const ScoredToken> scores) const;

  Route route_;
  std::string model_;
  bool has_logprobs_;
  const Tokenizer& tokenizer_;
  std::string id_;
  std::time_t created_ = std::time(nullptr);
};

// Adds a delta's reasoning and tool calls to a chat message, if it has any.
void add_chat_parts(const Delta& delta, bool with_indexes, Json& message);

}  // namespace sfi
