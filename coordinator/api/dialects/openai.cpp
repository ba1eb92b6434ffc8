#include "coordinator/api/dialects/openai.h"

#include <nlohmann/json.hpp>

#include "common/utf8.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// A JSON tree of a reply would take ten times the memory of its text. So each object is written as
// text, and then opened again here to take a last member.
void open_member(std::string_view key, std::string& text) {
  text.back() = ',';
  text += fmt::format("\"{}\":", key);
}

}  // namespace

std::string OpenAiDialect::token_text(std::string_view bytes) {
  if (is_utf8(bytes)) return std::string(bytes);
  std::string text = "bytes:";
  for (const unsigned char byte : bytes) text += fmt::format("\\x{:02x}", byte);
  return text;
}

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

Json OpenAiDialect::envelope(const Answer& answer, Part part) const {
  return {{"id", answer.id()},
          {"object", object_name(part)},
          {"created", answer.created_at()},
          {"model", answer.request().reply.model}};
}

// Builds the arrays a few tokens at a time, so that no large JSON tree is ever in memory.
void OpenAiDialect::append_logprobs(const Answer& answer, std::span<const ScoredToken> scores,
                                    std::string& text) const {
  constexpr size_t kAtOnce = 64;
  std::map<std::string, std::string> arrays;
  for (size_t first = 0; first < scores.size(); first += kAtOnce) {
    const Json part = logprobs(scores.subspan(first, std::min(kAtOnce, scores.size() - first)),
                               answer.tokenizer());
    for (const auto& [key, value] : part.items()) {
      if (!value.is_array()) continue;
      const std::string elements = dump_json(value);
      arrays[key].append(first > 0 ? "," : "").append(elements, 1, elements.size() - 2);
    }
  }
  const Json members =
      answer.request().settings.sampling.logprobs ? logprobs({}, answer.tokenizer()) : Json();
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

void OpenAiDialect::append_choice(const Answer& answer, int64_t index, const Delta& delta,
                                  Part part, std::string& text) const {
  Json choice = {
      {"index", index},
      {"finish_reason", delta.finish_reason == nullptr ? Json() : Json(delta.finish_reason)}};
  add_content(delta, part, choice);
  text += dump_json(choice);
  open_member("logprobs", text);
  append_logprobs(answer, delta.scores, text);
  text += '}';
}

std::string OpenAiDialect::whole(const Answer& answer) const {
  Json head = envelope(answer, Part::whole);
  head.update({{"usage", answer.usage()}, {"sfi", answer.steps()}});
  std::string text = dump_json(head);
  open_member("choices", text);
  text += '[';
  for (int64_t index = 0; const Delta& delta : answer.choices()) {
    if (index > 0) text += ',';
    append_choice(answer, index++, delta, Part::whole, text);
  }
  text += "]}";
  return text;
}

class OpenAiDialect::Chunks : public EventWriter {
 public:
  Chunks(const OpenAiDialect& dialect, int64_t num_choices)
      : dialect_(dialect), choices_(num_choices) {}

  // The last choice's last chunk waits for `on_end`, to carry the counts.
  std::string on_delta(const Answer& answer, int64_t index, const Delta& delta) override {
    const Part part = choices_[index] == Stage::unopened ? Part::opening : Part::chunk;
    last_ = dump_json(dialect_.envelope(answer, part));
    open_member("choices", last_);
    last_ += '[';
    dialect_.append_choice(answer, index, delta, part, last_);
    last_ += "]}";
    choices_[index] = delta.finish_reason == nullptr ? Stage::open : Stage::ended;
    return first_open() == std::ssize(choices_) ? "" : event(std::exchange(last_, {}));
  }

  // Sends an empty chunk, because some clients ignore server-sent comments.
  std::string keep_alive(const Answer& answer) override {
    return first_open() == std::ssize(choices_) ? "" : on_delta(answer, first_open(), {});
  }

  std::string on_end(const Answer& answer) override {
    if (!answer.is_complete())
      return event(error_response(503, answer.outcome().error).body) + event("[DONE]");
    open_member("sfi", last_);
    std::string text = event(last_ + dump_json(answer.steps()) + "}");
    if (answer.request().reply.include_usage) {
      Json counts = dialect_.envelope(answer, Part::chunk);
      counts.update(
          {{"choices", Json::array()}, {"usage", answer.usage()}, {"sfi", answer.steps()}});
      text += event(dump_json(counts));
    }
    return text + event("[DONE]");
  }

 private:
  enum class Stage : uint8_t { unopened, open, ended };

  static std::string event(const std::string& data) { return "data: " + data + "\n\n"; }
  int64_t first_open() const {
    return std::ranges::find_if(choices_, [](Stage stage) { return stage != Stage::ended; }) -
           choices_.begin();
  }

  const OpenAiDialect& dialect_;
  std::vector<Stage> choices_;
  std::string last_;
};

std::unique_ptr<EventWriter> OpenAiDialect::events(const Request& request) const {
  return std::make_unique<Chunks>(*this, request.num_choices());
}

}  // namespace sfi
