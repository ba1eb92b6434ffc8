#include <condition_variable>
#include <nlohmann/json.hpp>

#include "cli/batch_input.h"
#include "cli/batch_output.h"
#include "cli/commands.h"
#include "common/log.h"
#include "common/progress.h"
#include "coordinator/api/answers/answer.h"
#include "coordinator/api/dialects/dialect.h"
#include "coordinator/api/file_parts.h"
#include "coordinator/grammars/grammars.h"
#include "coordinator/http/api_error.h"
#include "coordinator/jobs/stored_request.h"
#include "kvstore/kv_identity.h"

namespace sfi {
namespace {

// What the engine has finished, on its way to the file.
struct Finished {
  std::string custom_id;
  int64_t num_sequences = 0;
  int64_t num_prompt_tokens = 0;
  std::shared_ptr<const Answer> answer;
};

struct Mailbag {
  std::mutex mutex;
  std::condition_variable filled;
  std::vector<Finished> finished;
};

class LineSink : public AnswerSink {
 public:
  LineSink(std::shared_ptr<Mailbag> bag, Finished line)
      : bag_(std::move(bag)), line_(std::move(line)) {}

  void on_end(const Answer& answer) override {
    line_.answer = answer.shared_from_this();
    const std::lock_guard lock(bag_->mutex);
    bag_->finished.push_back(std::move(line_));
    bag_->filled.notify_one();
  }

 private:
  std::shared_ptr<Mailbag> bag_;
  Finished line_;
};

// An answer holds for one request to one model, with one template and one set of defaults. Those
// show in a request that sets nothing, and the config in the KV's identity without any weights.
BatchOutput::Digests digests_of(const BatchInput& input, const ServedModel& model,
                                const NodeSettings& flags) {
  const Json bare = {{"prompt", Json::array({0})}, {"seed", 0}};
  const StoredRequest defaults =
      StoredRequest::of(read_request(completions_dialect(), {{bare, ""}}, model));
  const Checkpoint& checkpoint = model.checkpoint;
  const std::string served =
      sha256_hex(dump_json({model_fingerprint(checkpoint).whole,
                            kv_identity(checkpoint.config(), {}, 1), checkpoint.end_tokens(),
                            name_of(flags.weight_type), Json::parse(defaults.settings).at("body"),
                            model.chat_template ? model.chat_template->sources() : "",
                            flags.template_variables.value_or("")}));
  BatchOutput::Digests digests;
  for (const BatchLine& line : input.lines())
    digests[line.custom_id] =
        sha256_hex(std::string(line.digest.begin(), line.digest.end()) + served);
  return digests;
}

class Batch {
 public:
  Batch(Engine& engine, const ServedModel& model, BatchOutput& output,
        const BatchOutput::Digests& digests, int64_t num_lines)
      : engine_(engine),
        model_(model),
        output_(output),
        digests_(digests),
        progress_("batch", num_lines, ProgressBar::Unit::requests) {}

  void add(const BatchLine& line) {
    std::optional<Request> request;
    try {
      Json parsed = parse_json(line.text, "the line", model_.limits.json);
      read_files_of_line(parsed, {model_.limits.max_convert_seconds});
      request = read_batch_line({parsed, ""}, line.text, model_);
      Answer::check(engine_, *request);
      grammars_.attach(*request);
    } catch (const InputError& error) {
      output_.append(BatchOutput::line_for(line.custom_id, digests_.at(line.custom_id),
                                           error_response(error)));
      ++num_refused_;
      progress_.update(++num_done_);
      return;
    }
    // Twice what can run keeps the engine busy, and the rest of the file untokenized.
    const EngineSettings& limits = engine_.settings();
    const int64_t num_tokens = request->n * request->prompt_tokens();
    const int64_t most = std::min(2 * limits.scheduler.max_running, limits.max_queued_requests);
    store_finished(false);
    while (num_sequences_ > 0 && (num_sequences_ + request->num_choices() > most ||
                                  num_tokens_ + num_tokens > limits.max_queued_tokens)) {
      store_finished(true);
    }
    num_sequences_ += request->num_choices();
    num_tokens_ += num_tokens;
    const auto sink = std::make_shared<LineSink>(
        bag_, Finished{line.custom_id, request->num_choices(), num_tokens});
    Answer::start(engine_, model_.tokenizer(), *std::move(request), sink);
  }

  // Returns how many lines were refused.
  int64_t finish() {
    while (num_sequences_ > 0) store_finished(true);
    return num_refused_;
  }

 private:
  void store_finished(bool waits) {
    std::unique_lock lock(bag_->mutex);
    bag_->filled.wait(lock, [&] { return !waits || !bag_->finished.empty(); });
    const std::vector<Finished> finished = std::exchange(bag_->finished, {});
    lock.unlock();
    std::string lines;
    std::optional<std::string> failure;
    for (const auto& [custom_id, num_sequences, num_prompt_tokens, answer] : finished) {
      if (answer->is_complete()) {
        lines += BatchOutput::line_for(custom_id, digests_.at(custom_id),
                                       json_text_response(answer->result()));
      } else {
        failure = answer->outcome().error;
      }
      num_sequences_ -= num_sequences;
      num_tokens_ -= num_prompt_tokens;
    }
    output_.append(lines);
    if (failure) throw PeerError(*failure);
    progress_.update(num_done_ += std::ssize(finished));
  }

  Engine& engine_;
  const ServedModel& model_;
  Grammars grammars_{engine_, model_};
  BatchOutput& output_;
  const BatchOutput::Digests& digests_;
  ProgressBar progress_;
  const std::shared_ptr<Mailbag> bag_ = std::make_shared<Mailbag>();
  int64_t num_sequences_ = 0, num_tokens_ = 0;  // in the engine
  int64_t num_done_ = 0, num_refused_ = 0;
};

}  // namespace

void batch_command(Job& job, const BatchSettings& settings) {
  Node node(job, settings.node);
  std::optional<BatchInput> input;
  std::optional<BatchOutput> output;
  node.on_first_rank([&] {
    input.emplace(settings.input, Encoding::from_flag(settings.encoding),
                  settings.node.limits.json);
    output.emplace(settings.output);
  });
  const ServedModel& model = node.load_model();
  BatchOutput::Digests digests;
  std::vector<BatchLine> lines;
  node.on_first_rank([&] {
    digests = digests_of(*input, model, settings.node);
    const std::unordered_set<std::string> finished = output->keep_current(digests);
    std::ranges::copy_if(input->lines(), std::back_inserter(lines),
                         [&](const BatchLine& line) { return !finished.contains(line.custom_id); });
    log_info("{} requests, of which {} are finished already", digests.size(), finished.size());
  });
  node.open_kv_folder(Keeping::kept);
  node.check_device();
  node.run(model.max_context, [&](Engine& engine) {
    int64_t num_refused = 0;
    {
      Batch batch(engine, model, *output, digests, std::ssize(lines));
      for (const BatchLine& line : lines) batch.add(line);
      num_refused = batch.finish();
    }
    if (num_refused == std::ssize(digests))
      refuse("every request was refused: their lines in {} say why", settings.output);
    log_info("answered {} requests in {}", std::ssize(lines) - num_refused, settings.output);
    if (num_refused > 0)
      log_warning("{} were refused: their lines there say why, and a rerun tries them again",
                  num_refused);
  });
}

}  // namespace sfi
