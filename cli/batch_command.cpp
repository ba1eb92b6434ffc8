#include <condition_variable>
#include <nlohmann/json.hpp>

#include "cli/batch_input.h"
#include "cli/batch_output.h"
#include "cli/commands.h"
#include "common/log.h"
#include "common/progress.h"
#include "coordinator/api/answer.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// What the engine has finished, on its way to the file.
struct Finished {
  std::string lines;
  int64_t num_lines = 0;
  int64_t num_sequences = 0;
  int64_t num_prompt_tokens = 0;
  std::optional<std::string> failure;  // of the engine
};

struct Mailbag {
  std::mutex mutex;
  std::condition_variable filled;
  Finished finished;
};

class LineSink : public AnswerSink {
 public:
  LineSink(std::shared_ptr<Mailbag> bag, std::string custom_id, const Request& request)
      : bag_(std::move(bag)),
        custom_id_(std::move(custom_id)),
        num_sequences_(request.num_choices()),
        num_prompt_tokens_(request.n * request.prompt_tokens()) {}

  void on_end(const Answer& answer) override {
    const std::lock_guard lock(bag_->mutex);
    Finished& finished = bag_->finished;
    if (answer.is_complete()) {
      finished.lines += BatchOutput::line_for(custom_id_, json_response(answer.result()));
    } else {
      finished.failure = answer.outcome().error;
    }
    ++finished.num_lines;
    finished.num_sequences += num_sequences_;
    finished.num_prompt_tokens += num_prompt_tokens_;
    bag_->filled.notify_one();
  }

 private:
  std::shared_ptr<Mailbag> bag_;
  std::string custom_id_;
  int64_t num_sequences_, num_prompt_tokens_;
};

class Batch {
 public:
  Batch(Engine& engine, const ServedModel& model, BatchOutput& output, int64_t num_lines)
      : engine_(engine),
        model_(model),
        output_(output),
        progress_("batch", num_lines, ProgressBar::Unit::requests) {}

  void add(const BatchLine& line) {
    std::optional<Request> request;
    try {
      request = read_batch_line({parse_json(line.text, "the line", model_.limits.json), ""},
                                line.text, model_);
      Answer::check(engine_, *request);
    } catch (const InputError& error) {
      output_.append(BatchOutput::line_for(line.custom_id, error_response(error)));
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
    const auto sink = std::make_shared<LineSink>(bag_, line.custom_id, *request);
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
    bag_->filled.wait(lock, [&] { return !waits || bag_->finished.num_lines > 0; });
    const Finished finished = std::exchange(bag_->finished, {});
    lock.unlock();
    output_.append(finished.lines);
    if (finished.failure) throw PeerError(*finished.failure);
    num_sequences_ -= finished.num_sequences;
    num_tokens_ -= finished.num_prompt_tokens;
    progress_.update(num_done_ += finished.num_lines);
  }

  Engine& engine_;
  const ServedModel& model_;
  BatchOutput& output_;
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
  std::vector<BatchLine> lines;
  node.on_first_rank([&] {
    input.emplace(settings.input, settings.node.limits.json);
    std::unordered_set<std::string> ids;
    for (const BatchLine& line : input->lines()) ids.insert(line.custom_id);
    output.emplace(settings.output, ids);
    std::ranges::copy_if(input->lines(), std::back_inserter(lines),
                         [&](const BatchLine& line) { return !output->has(line.custom_id); });
    log_info("{} requests, of which {} are finished already", ids.size(),
             ids.size() - lines.size());
  });
  const ServedModel& model = node.load_model();
  node.open_kv_folder(Keeping::kept);
  node.check_device();
  node.run(model.max_context, [&](Engine& engine) {
    int64_t num_refused = 0;
    {
      Batch batch(engine, model, *output, std::ssize(lines));
      for (const BatchLine& line : lines) batch.add(line);
      num_refused = batch.finish();
    }
    log_info("answered {} requests in {}", std::ssize(lines) - num_refused, settings.output);
    if (num_refused > 0)
      log_warning("{} were refused: their lines there say why, and a rerun tries them again",
                  num_refused);
  });
}

}  // namespace sfi
