#include <nlohmann/json.hpp>

#include "coordinator/api/dialects/openai.h"

namespace sfi {
namespace {

void read_prompts(const JsonField& body, const ServedModel& model, Request& request) {
  const JsonField field = body.at("prompt");
  const bool is_list = field.is_array() && !field.raw().empty() && !field.raw().front().is_number();
  if (is_list && std::ssize(field.raw()) * request.n > model.limits.max_choices) {
    field.reject(fmt::format("times 'n' asks for more than the limit of {} choices (--max-choices)",
                             model.limits.max_choices));
  }
  const bool are_texts = is_list ? field.raw().front().is_string() : field.is_string();
  const EncodeOptions encoding = read_encoding(body);
  if (are_texts) request.reply.num_unechoed = std::ssize(model.tokenizer().encode("", encoding));
  for (const JsonField& prompt : is_list ? field.elements() : std::vector{field}) {
    if (!are_texts && !prompt.is_array()) prompt.reject_as_not("a string or an array of token ids");
    request.prompts.push_back(are_texts ? model.encode_prompt(prompt.string(), encoding)
                                        : prompt.integers(0, model.tokenizer().size() - 1));
  }
  const Sampling& sampling = request.settings.sampling;
  const int64_t num_values =
      request.prompt_tokens() * request.n * (sampling.logprobs ? sampling.num_top_logprobs + 4 : 1);
  if (request.reply.echo && num_values > model.limits.json.max_values) {
    body.at("echo").reject(
        fmt::format("would give more than the limit of {} values (--max-json-values): ask for "
                    "fewer choices or 'logprobs'",
                    model.limits.json.max_values));
  }
}

class Completions : public OpenAiDialect {
 public:
  using OpenAiDialect::OpenAiDialect;

  Request read(const RequestBody& body, const ServedModel& model) const override {
    constexpr int64_t kDefaultMaxTokens = 16;  // as in OpenAI's API
    refuse_unsupported(body.fields, Json::parse(R"({"tools": [], "messages": null})"));
    Request request = read_settings(body.fields, model, kDefaultMaxTokens);
    if (const auto count = body.fields.find("logprobs")) {
      request.settings.sampling.logprobs = true;
      request.settings.sampling.num_top_logprobs =
          static_cast<int32_t>(count->integer(0, kMaxTopLogprobs));
    }
    read_prompts(body.fields, model, request);
    return request;
  }

 private:
  const char* object_name(Part /*part*/) const override { return "text_completion"; }

  void add_content(const Delta& delta, Part /*part*/, Json& choice) const override {
    choice["text"] = delta.text;
  }

  Json logprobs(std::span<const ScoredToken> scores, const Tokenizer& tokenizer) const override {
    Json tokens = Json::array();
    Json logprobs = Json::array();
    Json tops = Json::array();
    Json offsets = Json::array();
    for (const auto& [sampled, text_offset, has_score] : scores) {
      const std::string text = token_text(tokenizer.bytes(sampled.chosen.token));
      Json top;
      if (has_score) top[text] = finite(sampled.chosen.logprob);
      for (const auto [token, logprob] : std::span(sampled.top, sampled.num_top)) {
        top[token_text(tokenizer.bytes(token))] = finite(logprob);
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
};

}  // namespace

const Dialect& completions_dialect() {
  static const Completions dialect({"/v1/completions", "prompt", "cmpl-", 32});
  return dialect;
}

}  // namespace sfi
