#include "coordinator/jobs/follow_ups.h"

#include <nlohmann/json.hpp>

#include "coordinator/api/dialects/dialect.h"

namespace sfi {
namespace {

// The fields that shape the prompt's start. A follow-up needs the same ones to find it cached.
constexpr std::array kInheritedFields{"cache_salt", "chat_template_kwargs", "tools",
                                      "add_special_tokens", "split_special_tokens"};

// The first choice, as an assistant's message. A job that was cut short gives the text that it had.
Json answer_of(const JsonField& job) {
  const std::optional<JsonField> result = job.find("result");
  const std::vector<JsonField> choices =
      (result ? result->at("choices") : job.at("partial")).elements();
  if (!choices.empty() && choices[0].find("message")) return choices[0].at("message").raw();
  return {{"role", "assistant"},
          {"content", choices.empty() ? "" : choices[0].at("text").string()}};
}

// `Json` sorts keys, but templates and schemas follow their order. So each field that may have keys
// is written as `source_of` gives it. The messages are not, since their files have become text.
std::string dump_in_order(const Json& body, const auto& source_of) {
  std::string text;
  for (const auto& [key, value] : body.items()) {
    const bool has_keys = value.is_structured() && key != "messages" && key != "prompt";
    text += (text.empty() ? "{" : ",") + dump_json(key) + ":";
    text += has_keys ? source_of(key).member(key).to_json() : dump_json(value);
  }
  return text + "}";
}

}  // namespace

std::optional<std::string> add_earlier_turns(Json& line, std::string_view text,
                                             const Tenant& tenant, Jobs& jobs) {
  const JsonField fields(line, "");
  const std::optional<JsonField> id = fields.find("previous_job_id");
  if (!id) return std::nullopt;
  jobs.check_owner(id->string(), tenant);
  const Json described = Json::parse(jobs.describe(id->string()));
  const JsonField job(described, "the earlier job");
  if (!job.find("ended_at"))
    id->reject("names a job that has not ended: wait for it, or cancel it");
  if (const std::string& url = job.at("url").string(); url != fields.at("url").string())
    fields.at("url").reject_as_not(fmt::format("the earlier job's, {}", url));
  const std::string kept = jobs.with_store([&](JobStore& store) {
    return store.database().text("SELECT body FROM conversations WHERE id = ?", {id->string()});
  });
  if (kept.empty()) {
    id->reject(
        "names a job that did not keep its conversation: it had no 'keep_conversation', or the "
        "store was half full. Send the documents again");
  }
  Json merged = Json::parse(kept);
  const JsonField body = fields.at("body");
  Json answer = answer_of(job);
  for (const std::string& key : body.keys()) {
    if (key != "messages" && key != "prompt" && body.find(key)) merged[key] = body.at(key).raw();
  }
  if (merged.contains("messages")) {
    merged["messages"].push_back(std::move(answer));
    for (const JsonField& message : body.at("messages").elements())
      merged["messages"].push_back(message.raw());
  } else {
    merged["prompt"].get_ref<std::string&>() +=
        answer.at("content").get<std::string>() + "\n\n" + body.at("prompt").string();
  }
  const OrderedBody own = body_of_line(text),
                    earlier = [&] { return jinja::Value::from_json(kept); };
  const auto source_of = [&](const std::string& key) {
    return (body.find(key) ? own : earlier).get();
  };
  std::string joined = R"({"body":)" + dump_in_order(merged, source_of) + "}";
  line["body"] = std::move(merged);
  return joined;
}

void keep_conversation(const JsonField& line, std::string_view text, Jobs& jobs,
                       JobOrigin& origin) {
  const JsonField body = line.at("body");
  Json kept = line.at("url").string() == chat_dialect().facts.path
                  ? Json{{"messages", body.at("messages").raw()}}
                  : Json{{"prompt", body.at("prompt").string()}};
  for (const char* key : kInheritedFields) {
    if (const auto field = body.find(key)) kept[key] = field->raw();
  }
  const OrderedBody own = body_of_line(text);
  const auto stored = std::make_shared<const std::string>(
      dump_in_order(kept, [&](const std::string&) { return own.get(); }));
  if (!jobs.with_store(
          [&](JobStore& store) { return store.is_under_half_with(std::ssize(*stored)); }))
    return;
  origin.bytes += std::ssize(*stored);
  origin.write = [id = origin.id, stored](Database& database) {
    database.run("INSERT INTO conversations VALUES (?, ?)", {id, *stored});
  };
}

}  // namespace sfi
