#include "coordinator/api/http_answer.h"

#include <mutex>
#include <nlohmann/json.hpp>

#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// Some clients ignore comments, so a stream is kept alive with empty chunks.
constexpr Seconds kKeepAlive{1};

class WholeReply : public AnswerSink {
 public:
  explicit WholeReply(std::shared_ptr<HttpReply> reply) : reply_(std::move(reply)) {}

  void on_end(const Answer& answer) override {
    answer.log(answer.format().id());
    if (answer.is_complete()) {
      reply_->send_later(
          [ended = answer.shared_from_this()] { return json_text_response(ended->result()); });
    } else {
      reply_->send(error_response(503, answer.outcome().error));
    }
  }

 private:
  std::shared_ptr<HttpReply> reply_;
};

class StreamedReply : public AnswerSink {
 public:
  StreamedReply(const Request& request, std::shared_ptr<HttpReply> reply)
      : reply_(std::move(reply)),
        include_usage_(request.reply.include_usage),
        choices_(request.num_choices()) {}

  // The headers go out without waiting for the prefill. It may race with the engine's calls.
  void begin() {
    std::call_once(begun_, [&] { reply_->begin_stream(event_stream_head()); });
  }

  void on_progress(const Answer& answer) override {
    if (Clock::now() - last_event_ < kKeepAlive) return;
    const auto open =
        std::ranges::find_if(choices_, [](Stage stage) { return stage != Stage::ended; });
    if (open != choices_.end()) on_delta(answer, open - choices_.begin(), {});
  }

  // The last choice's last chunk waits for `on_end`, to carry the counts.
  bool on_delta(const Answer& answer, int64_t index, const Delta& delta) override {
    last_ = answer.format().chunk(index, delta, choices_[index] == Stage::unopened);
    choices_[index] = delta.finish_reason == nullptr ? Stage::open : Stage::ended;
    if (delta.finish_reason == nullptr ||
        std::ranges::count(choices_, Stage::ended) < std::ssize(choices_))
      send(dump_json(last_));
    return true;
  }

  void on_end(const Answer& answer) override {
    answer.log(answer.format().id());
    if (answer.is_complete()) {
      last_["sfi"] = answer.steps();
      send(dump_json(last_));
      last_["choices"] = Json::array();
      last_["usage"] = answer.usage();
      if (include_usage_) send(dump_json(last_));
    } else {
      send(error_response(503, answer.outcome().error).body);
    }
    send("[DONE]");
    reply_->end_stream();
  }

 private:
  enum class Stage : uint8_t { unopened, open, ended };

  void send(const std::string& data) {
    begin();
    reply_->write("data: " + data + "\n\n");
    last_event_ = Clock::now();
  }

  std::shared_ptr<HttpReply> reply_;
  bool include_usage_;
  std::vector<Stage> choices_;
  std::once_flag begun_;
  Clock::time_point last_event_ = Clock::now();
  Json last_;
};

}  // namespace

void answer_over_http(Engine& engine, const Tokenizer& tokenizer, Request request,
                      const std::shared_ptr<HttpReply>& reply) {
  const auto stream =
      request.reply.stream ? std::make_shared<StreamedReply>(request, reply) : nullptr;
  const std::vector<SequenceId> ids = Answer::start(
      engine, tokenizer, std::move(request),
      stream ? std::shared_ptr<AnswerSink>(stream) : std::make_shared<WholeReply>(reply));
  reply->on_abandoned([&engine, ids] { engine.cancel(ids); });
  if (stream) stream->begin();
}

}  // namespace sfi
