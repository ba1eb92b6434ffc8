// `sfi submit` and `sfi jobs`.
#include <fmt/chrono.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <ctime>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/documents.h"
#include "common/ids.h"
#include "common/log.h"
#include "common/progress.h"
#include "common/utf8.h"
#include "common/web_request.h"
#include "coordinator/api/metadata.h"

namespace sfi {
namespace {

std::string farewell;  // for the signal's handler

void detach(int signal) {
  if (::write(STDERR_FILENO, farewell.data(), farewell.size()) < 0) std::_Exit(1);
  std::_Exit(128 + signal);
}

void detach_on_ctrl_c(const std::string& id) {
  farewell = fmt::format("\nDetached: the job goes on. `sfi jobs follow {}` shows it again.\n",
                         printable(id));
  std::signal(SIGINT, detach);
}

int64_t count_in(const JsonField& progress, const char* key) {
  return progress.at(key).integer(0, INT64_MAX);
}

// The first choice of a job that has ended, or as much of it as there was.
std::string first_text_of(const JsonField& job) {
  const std::optional<JsonField> result = job.find("result");
  const std::optional<JsonField> choices = result ? result->at("choices") : job.find("partial");
  if (!choices || choices->size() == 0) return "";
  const JsonField choice = choices->element(0);
  return choice.find("message") ? choice.at("message").string_or("content", "")
                                : choice.at("text").string();
}

// A terminal sees the text as it comes. Anything else gets the result alone, since text that has
// been written cannot be taken back if the job starts again.
void follow(const JobClient& client, const JsonField& job, bool prints_json) {
  const std::string& id = job.at("id").string();
  const bool streams = !prints_json && ::isatty(STDOUT_FILENO) != 0;
  AnswerPrinter printer;
  std::optional<ProgressBar> bar;
  bool has_printed = false;
  bool was_held = false;
  const Json ended = client.follow(id, [&](const std::string& event, const JsonField& data) {
    if (event == "progress" && !has_printed) {
      if (const auto held = data.find("held"); held && !std::exchange(was_held, true))
        log_warning("the job cannot start: {}", held->string());
      if (!bar) bar.emplace("prefill", count_in(data, "prompt_tokens"), ProgressBar::Unit::tokens);
      const std::optional<JsonField> eta = data.find("eta_seconds");
      bar->update(count_in(data, "prefilled_tokens"),
                  eta ? std::optional(eta->number(0, 1e18)) : std::nullopt);
    } else if (event == "text" && streams && count_in(data, "index") == 0) {
      bar.reset();
      has_printed = true;
      printer.print(data.at("text").string(), data.string_or("reasoning", ""));
    } else if (event == "restart") {
      if (std::exchange(has_printed, false)) printer.print("\n");
      log_warning("the job was interrupted, and its answer starts again");
    }
  });
  bar.reset();
  const JsonField last(ended, client.url());
  const std::optional<JsonField> result = last.find("result");
  const std::string text = prints_json ? dump_json(ended) : streams ? "" : first_text_of(last);
  if (result || has_printed || !text.empty()) {
    printer.print(text);
    printer.finish();
  }
  if (const auto error = last.find("error"))
    refuse("{} failed: {}", id, error->at("message").string());
  if (!result) refuse("{} was cancelled", id);
  log_summary(*result);
}

// Such as `report-7: Who signed it? [a.pdf, b.docx]`, on one line.
std::string describe_subject(const JsonField& job) {
  constexpr size_t kMostBytes = 60;
  const auto label = [&](const char* key) {
    return job.find("metadata") ? shortened(job.at("metadata").string_or(key, ""), kMostBytes) : "";
  };
  std::string text = label("question");
  if (const std::string files = label("files"); !files.empty()) text += " [" + files + "]";
  if (const auto own = job.find("custom_id"))
    text = shortened(own->string(), kMostBytes) + (text.empty() ? "" : ": " + text);
  return printable(text);
}

std::string table_row(const JsonField& job) {
  const JsonField progress = job.at("progress");
  const std::optional<JsonField> eta =
      job.find("ended_at") ? std::nullopt : progress.find("eta_seconds");
  const std::time_t created_at = count_in(job, "created_at");
  std::tm local{};
  ::localtime_r(&created_at, &local);
  return fmt::format("{:<30}{:<11}{:%F %T}{:>20}{:>11}{:>13}  {}\n",
                     printable(job.at("id").string()), printable(job.at("status").string()), local,
                     fmt::format("{}/{}", count_in(progress, "prefilled_tokens"),
                                 count_in(progress, "prompt_tokens")),
                     count_in(progress, "generated_tokens"),
                     eta ? format_duration(eta->number(0, 1e18)) : "", describe_subject(job));
}

void list(const JobClient& client, const JobsSettings& settings) {
  constexpr int64_t kPage = 1000;
  const std::string filter = settings.status ? "&status=" + percent_encoded(*settings.status) : "";
  Json jobs = Json::array();
  bool has_more = true;
  for (std::string after; has_more && std::ssize(jobs) < settings.limit;) {
    const Json parsed = client.call(
        "GET", fmt::format("/v1/jobs?limit={}{}{}",
                           std::min(kPage, settings.limit - std::ssize(jobs)), filter, after));
    const JsonField page(parsed, client.url());
    for (const JsonField& job : page.at("data").elements()) jobs.push_back(job.raw());
    has_more = page.at("has_more").boolean();
    after = "&after=" + percent_encoded(page.string_or("last_id", ""));
  }
  std::string text = fmt::format("{:<30}{:<11}{:<19}{:>20}{:>11}{:>13}  question\n", "id", "status",
                                 "created", "prefilled", "generated", "time left");
  for (const Json& job : jobs) text += table_row({job, client.url()});
  std::fputs((settings.json ? dump_json(jobs) + "\n" : text).c_str(), stdout);
  if (has_more) log_info("there are older jobs: raise --limit");
}

// What tells a job from the others in a list. A follow-up has the files of its earlier job too.
Json metadata_of(const UserMessage& message, std::string files) {
  constexpr size_t kMostBytes = kMostMetadataChars - 3;
  for (const UserMessage::File& file : message.files) {
    if (files.size() <= kMostBytes) files += (files.empty() ? "" : ", ") + file.name;
  }
  return {{"question", shortened(message.question, kMostBytes)},
          {"files", shortened(files, kMostBytes)}};
}

Json post_job(const JobClient& client, const SubmitSettings& settings, const UserMessage& message) {
  const Question& question = settings.question;
  bool is_chat = !question.raw;
  Json line = {{"keep_conversation", true}};
  std::string earlier_files;
  if (settings.previous_job) {
    if (question.system)
      refuse("a follow-up has its earlier job's system message: leave --system out");
    const Json parsed = client.call("GET", JobClient::path_of(*settings.previous_job));
    const JsonField earlier(parsed, client.url());
    is_chat = earlier.at("url").string() == chat_dialect().facts.path;
    earlier_files = earlier.at("metadata").string_or("files", "");
    line["previous_job_id"] = *settings.previous_job;
  }
  line["metadata"] = metadata_of(message, earlier_files);
  if (settings.custom_id) line["custom_id"] = *settings.custom_id;
  const std::string key = settings.idempotency_key.value_or(new_id("submit-"));
  const auto post = [&] {
    line["url"] = (is_chat ? chat_dialect() : completions_dialect()).facts.path;
    Json& body = line["body"] = question.body(is_chat, message.text);
    if (settings.model) body["model"] = *settings.model;
    if (settings.sparse_prefill) body["sfi"]["sparse_prefill"] = true;
    if (!settings.options.empty()) body["sfi"].update(Json(settings.options));
    if (settings.mode) body["sfi"]["mode"] = *settings.mode;
    return client.post("/v1/jobs", dump_json(line), key);
  };
  try {
    return post();
  } catch (const InputError& error) {
    if (error.code() != "no_chat_template" || settings.previous_job) throw;
    log_info("the model has no chat template: it continues the text as it is");
    is_chat = false;
    return post();
  }
}

int64_t count_tokens(const JobClient& client, std::string_view text) {
  const Json body = {
      {"prompt", text}, {"add_special_tokens", false}, {"split_special_tokens", true}};
  return count_in({client.post("/tokenize", dump_json(body)), client.url()}, "count");
}

}  // namespace

void submit_command(const SubmitSettings& settings) {
  const JobClient client(settings.server);
  const UserMessage message = compose_message(settings.question.files, settings.question.prompt);
  Json accepted;
  try {
    accepted = post_job(client, settings, message);
  } catch (const InputError& error) {
    message.explain(error, std::bind_front(count_tokens, std::cref(client)));
  }
  const JsonField job(accepted, client.url());
  detach_on_ctrl_c(job.at("id").string());
  log_info("the prompt has {} tokens; its job is {}", count_in(job.at("progress"), "prompt_tokens"),
           job.at("id").string());
  if (settings.detach) {
    std::puts((settings.json ? dump_json(accepted) : printable(job.at("id").string())).c_str());
  } else {
    follow(client, job, settings.json);
  }
}

void jobs_command(const JobsSettings& settings) {
  const JobClient client(settings.server);
  const std::string& action = settings.action;
  if ((action == "list") == settings.id.has_value()) {
    refuse("`sfi jobs {}` takes {} job's id", action, settings.id ? "no" : "a");
  }
  if (action == "list") {
    list(client, settings);
    return;
  }
  const std::string path = JobClient::path_of(*settings.id);
  const Json job = action == "cancel" ? client.call("POST", path + "/cancel")
                                      : client.call(action == "delete" ? "DELETE" : "GET", path);
  if (action == "follow") {
    detach_on_ctrl_c(*settings.id);
    follow(client, {job, client.url()}, settings.json);
  } else if (action == "show" || settings.json) {
    std::puts(job.dump(settings.json ? -1 : 2).c_str());
  } else {
    log_info("{} is {}", *settings.id, JsonField(job, client.url()).string_or("status", "deleted"));
  }
}

}  // namespace sfi
