// OpenAI's Responses protocol.
#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "coordinator/api/dialects/blocks.h"
#include "coordinator/api/dialects/responses_prompt.h"
#include "coordinator/api/metadata.h"

namespace sfi {
namespace {

Json response_head(const std::string& id, int64_t created_at, const std::string& model) {
  return {{"id", id},
          {"object", "response"},
          {"created_at", created_at},
          {"model", model},
          {"status", "in_progress"},
          {"error", nullptr},
          {"incomplete_details", nullptr},
          {"output", Json::array()}};
}

// Writes the output items of a response, and its fields other than the repeated ones.
class ResponseParts {
 public:
  explicit ResponseParts(const Request& request) {
    const Json repeated = Json::parse(request.reply.repeated);
    for (const Json& tool : repeated.at("tools")) {
      if (tool.at("type") != "namespace") continue;
      for (const Json& function : tool.at("tools")) {
        if (function.at("type") != "function") continue;
        names_[qualified_name(tool.at("name"), function.at("name"))] = {
            {"namespace", tool.at("name")}, {"name", function.at("name")}};
      }
    }
  }

  static std::string item_id(const Answer& answer, const Block& block, size_t index) {
    constexpr std::array kPrefixes{"rs", "msg", "fc"};  // by Block::Kind
    return fmt::format("{}_{}_{}", kPrefixes.at(static_cast<size_t>(block.kind)),
                       answer.id().substr(answer.id().find('_') + 1), index);
  }

  static Json content_part(const Block& block) {
    if (block.kind == Block::Kind::reasoning)
      return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  Json item(const Answer& answer, const Block& block, size_t index, std::string_view status) const {
    Json item = {{"id", item_id(answer, block, index)}, {"status", status}};
    if (block.kind == Block::Kind::call) {
      item.update({{"type", "function_call"},
                   {"call_id", block.call_id},
                   {"name", block.name},
                   {"arguments", block.text}});
      if (names_.contains(block.name)) item.update(names_.at(block.name));
      return item;
    }
    item["content"] = status == "in_progress" ? Json::array() : Json::array({content_part(block)});
    item.update(block.kind == Block::Kind::text
                    ? Json{{"type", "message"}, {"role", "assistant"}}
                    : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    return item;
  }

  static Json unfinished(const Answer& answer) {
    return response_head(answer.id(), answer.created_at(), answer.request().reply.model);
  }

  Json finished(const Answer& answer, std::span<const Block> blocks, const Delta& last) const {
    const Outcome& outcome = answer.outcome();
    const bool is_cut = outcome.ending == Ending::length;
    const int64_t prompt_tokens = answer.progress().prompt_tokens;
    Json response = unfinished(answer);
    response["status"] = is_cut ? "incomplete" : "completed";
    if (is_cut) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    for (size_t i = 0; i < blocks.size(); ++i) {
      response["output"].push_back(item(
          answer, blocks[i], i, is_cut && i + 1 == blocks.size() ? "incomplete" : "completed"));
    }
    response["usage"] = {
        {"input_tokens", prompt_tokens},
        {"input_tokens_details",
         {{"cached_tokens", outcome.cached_tokens}, {"cache_write_tokens", 0}}},
        {"output_tokens", outcome.num_generated},
        {"output_tokens_details", {{"reasoning_tokens", last.num_reasoning_tokens}}},
        {"total_tokens", prompt_tokens + outcome.num_generated}};
    response["sfi"] = answer.steps();
    return response;
  }

 private:
  std::map<std::string, Json> names_;  // the two fields of each function of a namespace
};

class ResponseEvents : public BlockWriter {
 public:
  explicit ResponseEvents(const Request& request) : parts_(request) {
    Json brief = Json::parse(request.reply.repeated);
    brief.update({{"instructions", nullptr}, {"tools", Json::array()}, {"metadata", nullptr}});
    brief.erase("text");
    brief_ = dump_json(brief);
  }

 private:
  std::string event(std::string_view name, Json fields) {
    fields.update({{"type", fmt::format("response.{}", name)}, {"sequence_number", num_events_++}});
    return typed_event(fields);
  }

  // The repeated fields may be long, and this runs on the engine's thread, so they stay text.
  std::string response_event(std::string_view name, std::string_view repeated, const Json& own) {
    const std::string type = fmt::format("response.{}", name);
    return typed_event(type, join_objects(R"({"response":)" + join_objects(repeated, own) + "}",
                                          {{"type", type}, {"sequence_number", num_events_++}}));
  }

  std::string item_event(const Answer& answer, std::string_view name, std::string_view status) {
    const size_t index = blocks().size() - 1;
    return event(name, {{"output_index", index},
                        {"item", parts_.item(answer, blocks().back(), index, status)}});
  }

  std::string part_event(const Answer& answer, std::string_view name, Json fields) {
    const size_t index = blocks().size() - 1;
    fields.update({{"output_index", index},
                   {"item_id", ResponseParts::item_id(answer, blocks().back(), index)}});
    if (blocks().back().kind != Block::Kind::call) fields["content_index"] = 0;
    return event(name, std::move(fields));
  }

  // `stage` is "delta" or "done".
  std::string text_event(const Answer& answer, const char* stage, Json fields) {
    constexpr std::array kNames{"reasoning_text", "output_text", "function_call_arguments"};
    const Block::Kind kind = blocks().back().kind;
    if (kind == Block::Kind::text) fields["logprobs"] = Json::array();
    return part_event(answer, fmt::format("{}.{}", kNames.at(static_cast<size_t>(kind)), stage),
                      std::move(fields));
  }

  std::string content_event(const Answer& answer, std::string_view name) {
    const Block& block = blocks().back();
    if (block.kind == Block::Kind::call) return "";
    return part_event(answer, name, {{"part", ResponseParts::content_part(block)}});
  }

  std::string start(const Answer& answer) override {
    const std::string created = response_event("created", answer.request().reply.repeated,
                                               ResponseParts::unfinished(answer));
    return created + wait(answer);
  }

  std::string open_block(const Answer& answer) override {
    const std::string added = item_event(answer, "output_item.added", "in_progress");
    return added + content_event(answer, "content_part.added");
  }

  std::string extend_block(const Answer& answer, const std::string& more) override {
    return text_event(answer, "delta", {{"delta", more}});
  }

  std::string close_block(const Answer& answer, bool is_cut) override {
    const Block& block = blocks().back();
    std::string events = text_event(answer, "done",
                                    block.kind == Block::Kind::call
                                        ? Json{{"arguments", block.text}, {"name", block.name}}
                                        : Json{{"text", block.text}});
    events += content_event(answer, "content_part.done");
    return events + item_event(answer, "output_item.done", is_cut ? "incomplete" : "completed");
  }

  // Codex does not count a comment as a sign of life. This event comes each second, so it leaves
  // out the long fields.
  std::string wait(const Answer& answer) override {
    if (!blocks().empty()) return extend_block(answer, "");
    return response_event("in_progress", brief_, ResponseParts::unfinished(answer));
  }

  std::string finish(const Answer& answer, const Delta& last) override {
    const Json response = parts_.finished(answer, blocks(), last);
    return response_event(response.at("status").get<std::string>(), answer.request().reply.repeated,
                          response);
  }

  std::string fail(const Answer& answer) override {
    Json response = ResponseParts::unfinished(answer);
    response.update({{"status", "failed"},
                     {"error", {{"code", "server_error"}, {"message", answer.outcome().error}}}});
    return response_event("failed", answer.request().reply.repeated, response);
  }

  ResponseParts parts_;
  std::string brief_;  // the repeated fields, with the long ones emptied
  int64_t num_events_ = 0;
};

// What a response says of its request.
Json repeated_fields(const JsonField& body, const Sampling& sampling) {
  if (const auto metadata = body.find("metadata")) check_metadata(*metadata);
  Json fields = {{"instructions", nullptr},
                 {"max_output_tokens", nullptr},
                 {"metadata", Json::object()},
                 {"parallel_tool_calls", true},
                 {"previous_response_id", nullptr},
                 {"text", {{"format", {{"type", "text"}}}}},
                 {"temperature", sampling.temperature},
                 {"tool_choice", "auto"},
                 {"tools", Json::array()},
                 {"top_p", sampling.top_p}};
  for (const auto& field : fields.items()) {
    if (const auto given = body.find(field.key())) field.value() = given->raw();
  }
  return fields;
}

class Responses : public Dialect {
 public:
  using Dialect::Dialect;

  Request read(const RequestBody& body, const ServedModel& model) const override {
    static const Json unsupported = Json::parse(R"({
      "n": 1, "echo": false, "conversation": null, "prompt": null, "truncation": "disabled",
      "top_logprobs": 0, "moderation": null})");
    refuse_unsupported(body.fields, unsupported);
    if (const auto previous = body.fields.find("previous_response_id");
        previous && !body.earlier_items)
      previous->reject("is not supported in a batch: send the whole conversation");
    if (const auto include = body.fields.find("include")) {
      for (size_t i = 0; i < include->size(); ++i) {
        if (include->element(i).string() == "message.output_text.logprobs")
          include->element(i).reject("is not supported on this route: use /v1/chat/completions");
      }
    }
    Request request = read_settings(body.fields, model);
    int32_t& max_tokens = request.settings.max_tokens;
    max_tokens = static_cast<int32_t>(std::min<int64_t>(
        body.fields.integer_or("max_output_tokens", max_tokens, 0, INT64_MAX), INT32_MAX));
    set_chat_prompt(read_responses_prompt(body, model), model, request);
    request.reply.repeated = dump_json(repeated_fields(body.fields, request.settings.sampling));
    return request;
  }

  std::unique_ptr<EventWriter> events(const Request& request) const override {
    return std::make_unique<ResponseEvents>(request);
  }

  std::string whole(const Answer& answer) const override {
    const Delta& all = answer.choices().front();
    return join_objects(answer.request().reply.repeated,
                        ResponseParts(answer.request()).finished(answer, blocks_of(all), all));
  }

  // Codex compacts its history on one code only.
  HttpResponse error(HttpResponse response) const override {
    if (response.status != 400) return response;
    Json body = Json::parse(response.body);
    Json& error = body.at("error");
    if (error.at("param") == "prompt" && !error.at("code").is_null())
      error["param"] = facts.prompt_field;
    if (error.at("param") == facts.prompt_field && error.at("code") == "kv_capacity_exceeded")
      error["code"] = "context_length_exceeded";
    response.body = dump_json(body);
    return response;
  }
};

}  // namespace

std::string describe_unfinished_response(const Request& request) {
  const ReplyOptions& reply = request.reply;
  return join_objects(reply.repeated, response_head(reply.id, reply.created_at, reply.model));
}

const Dialect& responses_dialect() {
  static const Responses dialect({"/v1/responses", "input", "resp_", 0});
  return dialect;
}

}  // namespace sfi
