#include <nlohmann/json.hpp>

#include "coordinator/api/dialects/chat_prompt.h"
#include "coordinator/api/dialects/openai.h"

namespace sfi {
namespace {

class Chat : public OpenAiDialect {
 public:
  using OpenAiDialect::OpenAiDialect;

  // The prompt comes last, since it is the slow part.
  Request read(const RequestBody& body, const ServedModel& model) const override {
    static const Json unsupported = Json::parse(R"({
      "prompt": null, "echo": false, "functions": [], "function_call": "none", "audio": null,
      "modalities": ["text"], "web_search_options": null, "verbosity": "medium", "moderation": null,
      "chat_template": null, "documents": []})");
    refuse_unsupported(body.fields, unsupported);
    Request request = read_settings(body.fields, model);
    read_logprobs(body.fields, request.settings.sampling);
    set_chat_prompt(read_chat_prompt(body, model), model, request);
    return request;
  }

 private:
  const char* object_name(Part part) const override {
    return part == Part::whole ? "chat.completion" : "chat.completion.chunk";
  }

  void add_content(const Delta& delta, Part part, Json& choice) const override {
    Json& message = choice[part == Part::whole ? "message" : "delta"] = Json::object();
    if (part != Part::chunk) message["role"] = "assistant";
    if (part == Part::whole) {
      message["content"] = !delta.text.empty() || delta.calls.empty() ? Json(delta.text) : Json();
      message["refusal"] = nullptr;
    } else if (!delta.text.empty() || (!delta.has_text() && delta.finish_reason == nullptr)) {
      message["content"] = delta.text;
    }
    add_chat_parts(delta, part != Part::whole, message);
  }

  Json logprobs(std::span<const ScoredToken> scores, const Tokenizer& tokenizer) const override {
    const auto describe = [&](const TokenLogprob& entry) {
      const std::string_view bytes = tokenizer.bytes(entry.token);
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
};

}  // namespace

const Dialect& chat_dialect() {
  static const Chat dialect({"/v1/chat/completions", "messages", "chatcmpl-", 96});
  return dialect;
}

}  // namespace sfi
