#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/documents.h"
#include "common/log.h"
#include "common/progress.h"
#include "coordinator/api/answers/answer.h"

namespace sfi {
namespace {

class Terminal : public AnswerSink {
 public:
  explicit Terminal(int64_t prompt_tokens)
      : progress_(std::in_place, "prefill", prompt_tokens, ProgressBar::Unit::tokens) {}

  void on_progress(const Answer& answer) override {
    if (progress_)
      progress_->update(answer.progress().prefilled_tokens, answer.progress().seconds_left);
  }

  bool on_delta(const Answer& /*answer*/, int64_t /*index*/, const Delta& delta) override {
    progress_.reset();
    printer_.print(delta.text, delta.reasoning);
    return !printer_.has_failed();
  }

  void on_end(const Answer& answer) override {
    progress_.reset();
    if (answer.is_complete()) {
      result_.set_value(Json::parse(answer.result()));
    } else {
      result_.set_exception(std::make_exception_ptr(PeerError(answer.outcome().error)));
    }
  }

  void wait() {
    const Json result = ended_.get();
    printer_.finish();
    log_summary({result, ""});
  }

 private:
  std::optional<ProgressBar> progress_;
  AnswerPrinter printer_;
  std::promise<Json> result_;
  std::future<Json> ended_ = result_.get_future();
};

Request request_for(const Question& question, const std::string& message,
                    const ServedModel& model) {
  if (!question.raw && !model.chat_template)
    log_info("the model has no chat template: it continues the text as it is");
  const bool is_chat = !question.raw && model.chat_template;
  const Json body = question.body(is_chat, message);
  return read_request(is_chat ? chat_dialect() : completions_dialect(),
                      {{body, ""}, [&] { return jinja::Value::from_json(dump_json(body)); }},
                      model);
}

}  // namespace

void run_command(Job& job, const RunSettings& settings) {
  NodeSettings node_settings = settings.node;
  node_settings.chats = !settings.question.raw;
  Node node(job, node_settings);
  UserMessage message;
  node.on_first_rank(
      [&] { message = compose_message(settings.question.files, settings.question.prompt); });
  const ServedModel& model = node.load_model();
  node.open_kv_folder(Keeping::kept);
  node.run(model.max_context, [&](Engine& engine) {
    std::shared_ptr<Terminal> terminal;
    try {
      Request request = request_for(settings.question, message.text, model);
      log_info("the prompt has {} tokens", request.prompt_tokens());
      terminal = std::make_shared<Terminal>(request.prompt_tokens());
      Answer::start(engine, model.tokenizer(), std::move(request), terminal);
    } catch (const InputError& error) {
      message.explain(error, [&](std::string_view text) {
        return std::ssize(
            model.tokenizer().encode(text, {.add_special_tokens = false, .match_special = false}));
      });
    }
    message = {};
    terminal->wait();
  });
}

}  // namespace sfi
