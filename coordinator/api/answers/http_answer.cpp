#include "coordinator/api/answers/http_answer.h"

#include <mutex>

#include "coordinator/api/dialects/dialect.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

constexpr Seconds kKeepAlive{1};

class ReplySink : public AnswerSink, public std::enable_shared_from_this<ReplySink> {
 public:
  explicit ReplySink(BeforeEnd before_end) : before_end_(std::move(before_end)) {}

  void on_end(const Answer& answer) final {
    answer.log(answer.id());
    if (before_end_ && answer.is_complete()) {
      before_end_(answer, [self = shared_from_this(), ended = answer.shared_from_this()] {
        self->end(*ended);
      });
    } else {
      end(answer);
    }
  }

  virtual void end(const Answer& answer) = 0;

 private:
  BeforeEnd before_end_;
};

class WholeReply : public ReplySink {
 public:
  WholeReply(std::shared_ptr<HttpReply> reply, BeforeEnd before_end)
      : ReplySink(std::move(before_end)), reply_(std::move(reply)) {}

  void end(const Answer& answer) override {
    if (answer.is_complete()) {
      reply_->send_later(
          [ended = answer.shared_from_this()] { return json_text_response(ended->result()); });
    } else {
      reply_->send(
          answer.request().reply.dialect->error(error_response(503, answer.outcome().error)));
    }
  }

 private:
  std::shared_ptr<HttpReply> reply_;
};

class StreamedReply : public ReplySink {
 public:
  StreamedReply(const Request& request, std::shared_ptr<HttpReply> reply, BeforeEnd before_end)
      : ReplySink(std::move(before_end)),
        reply_(std::move(reply)),
        events_(request.reply.dialect->events(request)) {}

  // Sends the headers without waiting for the prefill. The request's thread and the engine's thread
  // may both call this.
  void begin() {
    std::call_once(begun_, [&] { reply_->begin_stream(event_stream_head()); });
  }

  void on_progress(const Answer& answer) override {
    if (Clock::now() - last_event_ >= kKeepAlive) send(events_->keep_alive(answer));
  }

  bool on_delta(const Answer& answer, int64_t index, const Delta& delta) override {
    send(events_->on_delta(answer, index, delta));
    return true;
  }

  void end(const Answer& answer) override {
    send(events_->on_end(answer));
    reply_->end_stream();
  }

 private:
  void send(const std::string& text) {
    begin();
    if (text.empty()) return;
    reply_->write(text);
    last_event_ = Clock::now();
  }

  std::shared_ptr<HttpReply> reply_;
  std::unique_ptr<EventWriter> events_;
  std::once_flag begun_;
  Clock::time_point last_event_ = Clock::now();
};

}  // namespace

void answer_over_http(Engine& engine, const Tokenizer& tokenizer, Request request,
                      const std::shared_ptr<HttpReply>& reply, const BeforeEnd& before_end) {
  const auto stream =
      request.reply.stream ? std::make_shared<StreamedReply>(request, reply, before_end) : nullptr;
  const std::vector<SequenceId> ids =
      Answer::start(engine, tokenizer, std::move(request),
                    stream ? std::shared_ptr<AnswerSink>(stream)
                           : std::make_shared<WholeReply>(reply, before_end));
  reply->on_abandoned([&engine, ids] { engine.cancel(ids); });
  if (stream) stream->begin();
}

}  // namespace sfi
