// The flags of `sfi run`, `sfi submit` and `sfi jobs`.
#include "cli/flags/flags.h"

namespace sfi {
namespace {

void add_question_flags(CLI::App& app, Question& question) {
  app.add_option("prompt", question.prompt, "The question; it follows the files");
  add_repeatable(app, "-f,--file", question.files.paths,
                 "A text, PDF, docx or HTML file, a folder, or - for standard input");
  add_repeatable(app, "--exclude", question.files.excluded,
                 "Files to leave out of folders, as a line of .gitignore");
  add_encoding_flag(app, question.files.encoding);
  app.add_flag("--keep-html", question.files.keeps_html, "Send HTML files with their markup");
  add_convert_flag(app, question.files.max_convert_seconds);
  app.add_option("--system", question.system, "A system message");
  app.add_flag("--raw,--no-chat-template", question.raw,
               "Continue the text, with no chat template");
  add_number(app, "--max-tokens", question.max_tokens,
             "Most tokens to generate (default: 4096, or 256 with no template)", 1, 1e18);
  std::map<std::string, double>& fields = question.numbers;
  add_field(app, "temperature", fields, "0 is greedy (default: the checkpoint's, or 1)", 0,
            kMaxTemperature);
  add_field(app, "top_p", fields, "Keep the likeliest tokens up to this probability", 0, 1);
  add_field(app, "top_k", fields, "Keep this many tokens; 0 keeps all", -1, INT32_MAX);
  add_field(app, "min_p", fields, "Drop tokens below this share of the likeliest", 0, 1);
  add_field(app, "presence_penalty", fields, "Taken from the logit of a token in the answer", -2,
            2);
  add_field(app, "frequency_penalty", fields, "The same, for each time that it is there", -2, 2);
  add_field(app, "repetition_penalty", fields,
            "Divides the logit of a token in the prompt or answer", 0.01, 100);
  app.add_option("--seed", question.seed, "Makes sampling repeatable");
  add_repeatable(app, "--stop", question.stops, "Text that ends the answer");
  app.add_flag("--ignore-eos", question.ignore_eos, "Go on past the end-of-text token");
}

void add_server_flags(CLI::App& app, ServerAddress& server) {
  app.add_option("--url", server.url, "The server")->envname("SFI_URL");
  add_key_flags(app, server.key);
}

}  // namespace

void add_encoding_flag(CLI::App& app, std::optional<std::string>& encoding) {
  app.add_option("--encoding", encoding,
                 "Of files with no byte order mark, such as windows-1252 (default: UTF-8)");
}

void add_convert_flag(CLI::App& app, int64_t& seconds) {
  add_number(app, "--max-convert-seconds", seconds,
             "Time to turn a PDF, docx or HTML file into text", 1, 86400);
}

void add_run_flags(CLI::App& app, RunSettings& run) {
  add_question_flags(app, run.question);
  add_template_flags(app, run.node);
  add_node_flags(app, run.node);
}

void add_submit_flags(CLI::App& app, SubmitSettings& submit) {
  add_question_flags(app, submit.question);
  add_server_flags(app, submit.server);
  app.add_flag("--detach", submit.detach, "Print the job's id, and do not wait");
  app.add_flag("--json", submit.json, "Print the job as JSON, in place of the answer or the id");
  app.add_option("--follow-up", submit.previous_job,
                 "Go on with the documents and conversation of this job")
      ->type_name("JOB");
  app.add_option("--custom-id", submit.custom_id, "Your own name for the job");
  app.add_option("--idempotency-key", submit.idempotency_key,
                 "The same command again then finds the same job");
  app.add_option("--cache-salt", submit.question.cache_salt,
                 "Shares cached prompts only with the same salt");
  app.add_option("--model", submit.model, "Refuse a server with another model");
  app.add_option("--chat-template-kwargs", submit.question.template_variables,
                 "The template's variables")
      ->type_name("JSON");
  app.option_defaults()->group("Slow-Fast Inference (default: the server's)");
  app.add_option("--mode", submit.mode, "exact, sfi or dense");
  app.add_option("--selector", submit.question.sfi_options, "Any other options")->type_name("JSON");
  add_sparse_flag(app, submit.sparse_prefill);
  SfiOptions defaults;
  for (const OptionSpec& spec : option_specs(defaults)) {
    if (spec.has_flag) add_field(app, spec.name, submit.options, spec.help, spec.min, spec.max);
  }
}

void add_jobs_flags(CLI::App& app, JobsSettings& jobs) {
  app.add_option("action", jobs.action, "What to do")
      ->check(CLI::IsMember({"list", "show", "follow", "cancel", "delete"}));
  app.add_option("id", jobs.id, "The job, for all but list");
  add_server_flags(app, jobs.server);
  app.add_option("--status", jobs.status,
                 "List only queued, running, completed, failed or cancelled jobs");
  add_number(app, "--limit", jobs.limit, "Most jobs to list, newest first", 1, 1e9);
  app.add_flag("--json", jobs.json, "Print JSON");
}

}  // namespace sfi
