#pragma once

#include <nlohmann/json.hpp>

#include "coordinator/api/dialects/chat_prompt.h"

namespace sfi {

// Makes a chat from the items of an agent's protocol, which may come in orders that templates
// refuse. Leading instructions become one system message, and later ones become the user's words.
// Neighbouring items of one role become one message.
class ChatBuilder {
 public:
  // `items` is the body's conversation, which errors name. All three must outlive the builder.
  ChatBuilder(const RequestBody& body, const JsonField& items, const ServedModel& model);

  // The body with its keys in order.
  const jinja::Value& in_order() const { return body_.in_order.get(); }

  void add_instructions(const std::string& text);
  void add_user_text(const std::string& text);
  void add_assistant_text(const std::string& text);
  void add_reasoning(const std::string& text);
  void add_call(const std::string& id, const std::string& name, const std::string& arguments);
  void add_result(const std::string& call_id, const std::string& text);

  // `given` has the description and any `strict`, and `parameters` is its schema from in_order().
  void add_tool(const std::string& name, const JsonField& given, jinja::Value parameters);
  void force_call(const std::string& name);
  // Sets a field of the chat, by OpenAI's name.
  void set(const char* key, Json value) { chat_[key] = std::move(value); }

  // Whether the last message is the assistant's, and holds text but no call.
  bool ends_in_assistant_text() const;
  ChatPrompt render();

 private:
  [[noreturn]] void refuse_length() const;
  bool ends_with(const char* role) const;
  Json& add_message(const char* role);
  Json& last_or_new(const char* role) {
    return ends_with(role) ? messages_.back() : add_message(role);
  }

  const RequestBody& body_;
  const JsonField& items_;
  const ServedModel& model_;
  Json chat_ = {{"messages", Json::array()}};
  Json& messages_ = chat_["messages"];
  std::vector<jinja::Value> tools_;
};

}  // namespace sfi
