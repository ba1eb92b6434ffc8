// Anthropic's Messages protocol.
#include <nlohmann/json.hpp>

#include "coordinator/api/dialects/blocks.h"
#include "coordinator/api/dialects/messages_prompt.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

Json anthropic_error(unsigned status, const Json& message, const Json& code = {}) {
  static const std::map<unsigned, const char*> types{{401, "authentication_error"},
                                                     {403, "permission_error"},
                                                     {404, "not_found_error"},
                                                     {429, "rate_limit_error"},
                                                     {503, "overloaded_error"}};
  const char* other = status < 500 ? "invalid_request_error" : "api_error";
  const char* type = types.contains(status) ? types.at(status) : other;
  return {{"type", "error"}, {"error", {{"type", type}, {"message", message}, {"code", code}}}};
}

// With an empty `input` for a call.
Json content_block(const Block& block) {
  if (block.kind == Block::Kind::text) return {{"type", "text"}, {"text", block.text}};
  if (block.kind == Block::Kind::reasoning)
    return {{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}};
  return {
      {"type", "tool_use"}, {"id", block.call_id}, {"name", block.name}, {"input", Json::object()}};
}

// The keys keep the model's order, so that the next turn's prompt repeats it. The
// protocol needs an object, so any other text is wrapped in one.
std::string input_of(const Block& call) {
  try {
    if (parse_json(call.text, "").is_object()) return jinja::Value::from_json(call.text).to_json();
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): it is wrapped below
  }
  return dump_json({{"INVALID_JSON", call.text}});
}

std::string content_block_text(const Block& block) {
  Json fields = content_block(block);
  if (block.kind != Block::Kind::call) return dump_json(fields);
  fields.erase("input");
  return join_objects(R"({"input":)" + input_of(block) + "}", fields);
}

Json stop_fields(const Delta& last) {
  const std::string_view finish = last.finish_reason;
  const char* reason = finish == "length" ? "max_tokens" : "end_turn";
  if (finish == "tool_calls") reason = "tool_use";
  if (finish != "stop" || last.met_stop.empty())
    return {{"stop_reason", reason}, {"stop_sequence", nullptr}};
  return {{"stop_reason", "stop_sequence"}, {"stop_sequence", last.met_stop}};
}

// `input_tokens` leaves out those that were cached.
Json message_usage(int64_t prompt_tokens, int64_t cached_tokens, int64_t output_tokens) {
  return {{"input_tokens", prompt_tokens - cached_tokens},
          {"cache_read_input_tokens", cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"output_tokens", output_tokens}};
}

Json message_usage(const Answer& ended) {
  return message_usage(ended.progress().prompt_tokens, ended.outcome().cached_tokens,
                       ended.outcome().num_generated);
}

Json message_head(const Answer& answer) {
  return {{"id", answer.id()},
          {"type", "message"},
          {"role", "assistant"},
          {"model", answer.request().reply.model}};
}

class MessageEvents : public BlockWriter {
  std::string start(const Answer& answer) override {
    Json message = message_head(answer);
    message.update({{"content", Json::array()},
                    {"stop_reason", nullptr},
                    {"stop_sequence", nullptr},
                    {"usage", message_usage(answer.progress().prompt_tokens, 0, 0)}});
    return typed_event({{"type", "message_start"}, {"message", std::move(message)}});
  }

  std::string block_event(const char* type, Json fields = Json::object()) const {
    fields.update({{"type", type}, {"index", blocks().size() - 1}});
    return typed_event(fields);
  }

  std::string open_block(const Answer& /*answer*/) override {
    return block_event("content_block_start", {{"content_block", content_block(blocks().back())}});
  }

  std::string extend_block(const Answer& /*answer*/, const std::string& more) override {
    // By Block::Kind.
    constexpr std::array<std::pair<const char*, const char*>, 3> kNames{
        {{"thinking_delta", "thinking"},
         {"text_delta", "text"},
         {"input_json_delta", "partial_json"}}};
    const auto [type, key] = kNames.at(static_cast<size_t>(blocks().back().kind));
    return block_event("content_block_delta", {{"delta", {{"type", type}, {key, more}}}});
  }

  std::string close_block(const Answer& /*answer*/, bool /*is_cut*/) override {
    return block_event("content_block_stop");
  }

  // Claude Code gives up on a stream of pings after some minutes, but not on empty deltas. Those
  // need an open block, which may stay empty, so a short wait gets pings.
  std::string wait(const Answer& answer) override {
    constexpr int kMostPings = 8;
    if (!blocks().empty()) return extend_block(answer, "");
    if (++num_pings_ <= kMostPings) return typed_event({{"type", "ping"}});
    const bool thinks = answer.request().reply.output.reasoning != Reasoning::none;
    return add(answer, {thinks ? Block::Kind::reasoning : Block::Kind::text});
  }

  std::string finish(const Answer& answer, const Delta& last) override {
    return typed_event({{"type", "message_delta"},
                        {"delta", stop_fields(last)},
                        {"usage", message_usage(answer)},
                        {"sfi", answer.steps()}}) +
           typed_event({{"type", "message_stop"}});
  }

  std::string fail(const Answer& answer) override {
    return typed_event(anthropic_error(503, answer.outcome().error));
  }

  int num_pings_ = 0;
};

class Messages : public Dialect {
 public:
  using Dialect::Dialect;

  Request read(const RequestBody& body, const ServedModel& model) const override {
    static const Json unsupported = Json::parse(R"({
      "n": 1, "echo": false, "mcp_servers": [], "container": null})");
    refuse_unsupported(body.fields, unsupported);
    Request request = read_settings(body.fields, model);
    if (const auto stops = body.fields.find("stop_sequences"))
      request.reply.stops = read_stops(*stops, model);
    set_chat_prompt(read_messages_prompt(body, model), model, request);
    return request;
  }

  std::unique_ptr<EventWriter> events(const Request& /*request*/) const override {
    return std::make_unique<MessageEvents>();
  }

  std::string whole(const Answer& answer) const override {
    const Delta& all = answer.choices().front();
    Json message = message_head(answer);
    message.update(stop_fields(all));
    message.update({{"usage", message_usage(answer)}, {"sfi", answer.steps()}});
    std::string content;
    for (const Block& block : blocks_of(all))
      content.append(content.empty() ? "" : ",").append(content_block_text(block));
    return join_objects(R"({"content":[)" + content + "]}", message);
  }

  HttpResponse error(HttpResponse response) const override {
    if (response.status < 400) return response;
    const Json given = Json::parse(response.body).at("error");
    response.body =
        dump_json(anthropic_error(response.status, given.at("message"), given.at("code")));
    return response;
  }
};

}  // namespace

const Dialect& messages_dialect() {
  static const Messages dialect({"/v1/messages", "messages", "msg_", 0});
  return dialect;
}

}  // namespace sfi
