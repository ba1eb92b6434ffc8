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

}  // namespace

bool add_earlier_turns(Json& line, const Tenant& tenant, Jobs& jobs) {
  const JsonField fields(line, "");
  const std::optional<JsonField> id = fields.find("previous_job_id");
  if (!id) return false;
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
  line["body"] = std::move(merged);
  return true;
}

void keep_conversation(const JsonField& line, Jobs& jobs, JobOrigin& origin) {
  const JsonField body = line.at("body");
  Json kept = line.at("url").string() == chat_dialect().facts.path
                  ? Json{{"messages", body.at("messages").raw()}}
                  : Json{{"prompt", body.at("prompt").string()}};
  for (const char* key : kInheritedFields) {
    if (const auto field = body.find(key)) kept[key] = field->raw();
  }
  const auto text = std::make_shared<const std::string>(dump_json(kept));
  if (!jobs.with_store(
          [&](JobStore& store) { return store.is_under_half_with(std::ssize(*text)); }))
    return;
  origin.bytes += std::ssize(*text);
  origin.write = [id = origin.id, text](Database& database) {
    database.run("INSERT INTO conversations VALUES (?, ?)", {id, *text});
  };
}

}  // namespace sfi
