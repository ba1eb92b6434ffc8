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

// A terminal sees the text as it comes. Anything else gets the result alone, since text that has
// been written cannot be taken back if the job starts again.
void follow(const JobClient& client, const JsonField& job) {
  const std::string& id = job.at("id").string();
  const bool streams = ::isatty(STDOUT_FILENO) != 0;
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
  if (const auto error = last.find("error"))
    refuse("{} failed: {}", id, error->at("message").string());
  if (!last.find("result")) refuse("{} was cancelled", id);
  const JsonField choice = last.at("result").at("choices").elements().at(0);
  if (!streams)
    printer.print(choice.find("message") ? choice.at("message").string_or("content", "")
                                         : choice.at("text").string());
  printer.finish();
  log_summary(last.at("result"));
}

std::string table_row(const JsonField& job) {
  const JsonField progress = job.at("progress");
  const std::optional<JsonField> eta =
      job.find("ended_at") ? std::nullopt : progress.find("eta_seconds");
  const std::time_t created_at = count_in(job, "created_at");
  std::tm local{};
  ::localtime_r(&created_at, &local);
  return fmt::format("{:<30}{:<11}{:%F %T}{:>20}{:>11}{:>13}\n", printable(job.at("id").string()),
                     printable(job.at("status").string()), local,
                     fmt::format("{}/{}", count_in(progress, "prefilled_tokens"),
                                 count_in(progress, "prompt_tokens")),
                     count_in(progress, "generated_tokens"),
                     eta ? format_duration(eta->number(0, 1e18)) : "");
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
  std::string text = fmt::format("{:<30}{:<11}{:<19}{:>20}{:>11}{:>13}\n", "id", "status",
                                 "created", "prefilled", "generated", "time left");
  for (const Json& job : jobs) text += table_row({job, client.url()});
  std::fputs((settings.json ? dump_json(jobs) + "\n" : text).c_str(), stdout);
  if (has_more) log_info("there are older jobs: raise --limit");
}

}  // namespace

void submit_command(const SubmitSettings& settings) {
  const JobClient client(settings.server);
  const Question& question = settings.question;
  const std::string message = compose_message(question.files, question.prompt);
  const std::string key = settings.idempotency_key.value_or(new_id("submit-"));
  const auto submit = [&](bool is_chat) {
    const char* url = (is_chat ? chat_dialect() : completions_dialect()).facts.path;
    Json body = question.body(is_chat, message);
    if (settings.model) body["model"] = *settings.model;
    if (settings.sparse_prefill) body["sfi"]["sparse_prefill"] = true;
    if (!settings.options.empty()) body["sfi"].update(Json(settings.options));
    if (settings.mode) body["sfi"]["mode"] = *settings.mode;
    return client.submit(dump_json({{"url", url}, {"body", std::move(body)}}), key);
  };
  Json accepted;
  try {
    accepted = submit(!question.raw);
  } catch (const InputError& error) {
    if (error.code() != "no_chat_template") throw;
    log_info("the model has no chat template: it continues the text as it is");
    accepted = submit(false);
  }
  const JsonField job(accepted, client.url());
  detach_on_ctrl_c(job.at("id").string());
  log_info("the prompt has {} tokens; its job is {}", count_in(job.at("progress"), "prompt_tokens"),
           job.at("id").string());
  if (settings.detach) {
    std::puts(printable(job.at("id").string()).c_str());
  } else {
    follow(client, job);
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
    follow(client, {job, client.url()});
  } else if (action == "show" || settings.json) {
    std::puts(job.dump(settings.json ? -1 : 2).c_str());
  } else {
    log_info("{} is {}", *settings.id, JsonField(job, client.url()).string_or("status", "deleted"));
  }
}

}  // namespace sfi
