#include "coordinator/api/reply_format.h"

#include <nlohmann/json.hpp>

#include "common/ids.h"
#include "common/utf8.h"

namespace sfi {
namespace {

// A token that is not whole characters is spelled as OpenAI does, such as "bytes:\xe2\x80".
std::string token_text(std::string_view bytes) {
  if (is_utf8(bytes)) return std::string(bytes);
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

// JSON has no infinity, and this is OpenAI's stand-in.
float finite(float logprob) { return logprob > -9999 ? logprob : -9999; }

}  // namespace

void add_chat_parts(const Delta& delta, bool with_indexes, Json& message) {
  if (!delta.reasoning.empty())
    message["reasoning"] = message["reasoning_content"] = delta.reasoning;
  for (const ToolCall& call : delta.calls) {
    Json entry = {{"function", {{"arguments", call.arguments}}}};
    if (with_indexes) entry["index"] = call.index;
    if (!call.id.empty()) {
      entry["id"] = call.id;
      entry["type"] = "function";
      entry["function"]["name"] = call.name;
    }
    message["tool_calls"].push_back(std::move(entry));
  }
}

ReplyFormat::ReplyFormat(const Request& request, const Tokenizer& tokenizer)
    : route_(request.reply.route),
      model_(request.reply.model),
      has_logprobs_(request.settings.sampling.logprobs),
      tokenizer_(tokenizer),
      id_(new_id(route_ == Route::chat ? "chatcmpl-" : "cmpl-")) {}

Json ReplyFormat::completion_logprobs(std::span<const ScoredToken> scores) const {
  Json tokens = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  Json offsets = Json::array();
  for (const auto& [sampled, text_offset, has_score] : scores) {
    const std::string text = token_text(tokenizer_.bytes(sampled.chosen.token));
    Json top;
    if (has_score) top[text] = finite(sampled.chosen.logprob);
    for (const auto [token, logprob] : std::span(sampled.top, sampled.num_top)) {
      top[token_text(tokenizer_.bytes(token))] = finite(logprob);
    }
    tokens.push_back(text);
    logprobs.push_back(has_score ? Json(finite(sampled.chosen.logprob)) : Json());
    tops.push_back(std::move(top));
    offsets.push_back(text_offset);
  }
  return {{"tokens", std::move(tokens)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

Json ReplyFormat::chat_logprobs(std::span<const ScoredToken> scores) const {
  const auto describe = [&](const TokenLogprob& entry) {
    const std::string_view bytes = tokenizer_.bytes(entry.token);
    return Json{{"token", token_text(bytes)},
                {"logprob", finite(entry.logprob)},
                {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  Json content = Json::array();
  for (const ScoredToken& scored : scores) {
    Json entry = describe(scored.sampled.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : std::span(scored.sampled.top, scored.sampled.num_top))
      top.push_back(describe(other));
    content.push_back(std::move(entry));
  }
  return {{"content", std::move(content)}, {"refusal", nullptr}};
}

Json ReplyFormat::choice(int64_t index, const Delta& delta) const {
  Json choice = {
      {"index", index},
      {"finish_reason", delta.finish_reason == nullptr ? Json() : Json(delta.finish_reason)}};
  if (route_ == Route::completions) choice["text"] = delta.text;
  return choice;
}

Json ReplyFormat::logprobs(std::span<const ScoredToken> scores) const {
  if (!has_logprobs_) return nullptr;
  return route_ == Route::chat ? chat_logprobs(scores) : completion_logprobs(scores);
}

// Each member that is an array is made a few tokens at a time.
void ReplyFormat::append_logprobs(std::span<const ScoredToken> scores, std::string& text) const {
  constexpr size_t kAtOnce = 64;
  std::map<std::string, std::string> arrays;
  for (size_t first = 0; first < scores.size(); first += kAtOnce) {
    const Json part = logprobs(scores.subspan(first, std::min(kAtOnce, scores.size() - first)));
    for (const auto& [key, value] : part.items()) {
      if (!value.is_array()) continue;
      const std::string elements = dump_json(value);
      arrays[key].append(first > 0 ? "," : "").append(elements, 1, elements.size() - 2);
    }
  }
  const Json members = logprobs({});
  char separator = '{';
  for (const auto& [key, value] : members.items()) {
    text += fmt::format("{}\"{}\":", std::exchange(separator, ','), key);
    if (value.is_array()) {
      text.append("[").append(arrays[key]).append("]");
    } else {
      text += dump_json(value);
    }
  }
  text += members.is_null() ? "null" : "}";
}

Json ReplyFormat::envelope(const char* chat_object, Json choices) const {
  return {{"id", id_},
          {"object", route_ == Route::chat ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_},
          {"choices", std::move(choices)}};
}

Json ReplyFormat::chunk(int64_t index, const Delta& delta, bool opens) const {
  Json entry = choice(index, delta);
  entry["logprobs"] = logprobs(delta.scores);
  if (route_ == Route::chat) {
    Json& message = entry["delta"] = Json::object();
    if (opens) message["role"] = "assistant";
    if (!delta.text.empty() || (!delta.has_text() && delta.finish_reason == nullptr))
      message["content"] = delta.text;
    add_chat_parts(delta, true, message);
  }
  return envelope("chat.completion.chunk", Json::array({std::move(entry)}));
}

std::string ReplyFormat::whole(std::span<const Delta> choices, const Json& more) const {
  // Each object's text is opened again, to take a last member.
  Json head = envelope("chat.completion", {});
  head.erase("choices");
  head.update(more);
  std::string text = dump_json(head);
  text.back() = ',';
  text += R"("choices":[)";
  for (int64_t index = 0; index < std::ssize(choices); ++index) {
    const Delta& delta = choices[index];
    Json entry = choice(index, delta);
    if (route_ == Route::chat) {
      const bool has_content = !delta.text.empty() || delta.calls.empty();
      entry["message"] = {{"role", "assistant"},
                          {"content", has_content ? Json(delta.text) : Json()},
                          {"refusal", nullptr}};
      add_chat_parts(delta, false, entry["message"]);
    }
    text.append(index > 0 ? "," : "").append(dump_json(entry)).back() = ',';
    text += R"("logprobs":)";
    append_logprobs(delta.scores, text);
    text += '}';
  }
  text += "]}";
  return text;
}

}  // namespace sfi
