#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/dialects/messages_prompt.h"
#include "coordinator/api/routes/routes.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// Counting takes prompts that the context could not hold. `field` is where the text came from.
std::vector<Token> encode_for_count(std::string_view text, EncodeOptions options,
                                    const JsonField& field, const ServedModel& model) {
  const int64_t limit = options.stop_after = model.limits.json.max_values;
  std::vector<Token> tokens = model.tokenizer().encode(text, options);
  if (std::ssize(tokens) > limit)
    field.reject(fmt::format("has more than the limit of {} tokens (--max-json-values)", limit));
  return tokens;
}

Json count_message_tokens(const RequestBody& body, const ServedModel& model) {
  read_model_field(body.fields, model);
  const ChatPrompt prompt = read_messages_prompt(body, model);
  return {{"input_tokens", encode_for_count(prompt.rendered.text, prompt.encoding(),
                                            body.fields.at("messages"), model)
                               .size()}};
}

Json tokenize(const RequestBody& body, const ServedModel& model) {
  read_model_field(body.fields, model);
  std::vector<Token> tokens;
  if (body.fields.find("messages")) {
    if (const auto both = body.fields.find("prompt"))
      both->reject("cannot be given with 'messages'");
    const ChatPrompt prompt = read_chat_prompt(body, model);
    tokens = encode_for_count(prompt.rendered.text, prompt.encoding(), body.fields.at("messages"),
                              model);
  } else {
    const JsonField text = body.fields.at("prompt");
    tokens = encode_for_count(text.string(), read_encoding(body.fields), text, model);
  }
  return {{"tokens", tokens}, {"count", tokens.size()}};
}

void extract(const Call& call, const ServedModel& model) {
  const HttpRequest& request = call.request;
  const std::string name = request.parameter("name").value_or("document");
  if (name.size() > kMostFileNameBytes)
    refuse("'name' is over {} bytes: shorten it", kMostFileNameBytes);
  const DocumentOptions options{
      .encoding = {request.parameter("encoding"), "the 'encoding' option"},
      .max_seconds = model.limits.max_convert_seconds,
      .stop = call.stop};
  if (needs_converter(request.body, name, options) && call.moves_to_converting_thread()) return;
  const Document document = read_document(request.body, name, options);
  std::string prompt;
  append_document(prompt, name, document.text);
  const size_t count =
      model.encode_prompt(prompt, {.add_special_tokens = false, .match_special = false}).size();
  call.reply->send(json_response({{"prompt", std::move(prompt)},
                                  {"count", count},
                                  {"format", document.format},
                                  {"encoding", document.encoding},
                                  {"warnings", document.warnings}}));
}

Json detokenize(const JsonField& body, const ServedModel& model) {
  read_model_field(body, model);
  return {{"prompt",
           model.tokenizer().decode(body.at("tokens").integers(0, model.tokenizer().size() - 1))}};
}

}  // namespace

std::vector<ApiRoute> text_routes(const Serving& serving) {
  const ServedModel& model = serving.model;
  const int64_t max_length = serving.engine.max_length(model.options);
  const auto give_tokens = [&model, max_length](const Call& call, const Json& parsed) {
    Json reply = tokenize(body_of(call, parsed), model);
    reply["max_model_len"] = max_length;
    call.reply->send(json_response(reply));
  };
  const auto give_count = [&model](const Call& call, const Json& parsed) {
    call.reply->send(json_response(count_message_tokens(body_of(call, parsed), model)));
  };
  return {
      {"POST", "/tokenize", serving.bodies.handler(give_tokens)},
      {"POST", "/v1/messages/count_tokens", serving.bodies.handler(give_count), Key::needed,
       std::bind_front(&Dialect::error, &messages_dialect())},
      {"POST", "/extract", [&model](const Call& call) { extract(call, model); }},
      {"POST", "/detokenize",
       [&model](const Call& call) {
         call.reply->send(
             json_response(detokenize({parse_body(call, model.limits.json), ""}, model)));
       }},
  };
}

}  // namespace sfi
