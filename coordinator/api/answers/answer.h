#pragma once

#include <ctime>
#include <memory>

#include "coordinator/api/answers/choice.h"
#include "coordinator/api/answers/step_details.h"
#include "coordinator/engine/engine.h"

namespace sfi {

class Answer;

// The progress of all of a request's choices together.
struct AnswerProgress {
  int64_t prompt_tokens = 0;
  int64_t prefilled_tokens = 0;
  int64_t generated_tokens = 0;
  std::optional<double> seconds_left;
};

// Where an answer goes: a connection, a job, a batch or a terminal. It is called on the engine's
// thread, and must not block.
class AnswerSink {
 public:
  virtual ~AnswerSink() = default;
  // Called between rounds.
  virtual void on_progress(const Answer& /*answer*/) {}
  // Returning false stops that choice.
  virtual bool on_delta(const Answer& /*answer*/, int64_t /*index*/, const Delta& /*delta*/) {
    return true;
  }
  // Always the last call.
  virtual void on_end(const Answer& answer) = 0;
};

// A request as it runs: a sequence for each choice.
class Answer : public std::enable_shared_from_this<Answer> {
 public:
  // Throws InputError if the engine can never run the request.
  static void check(const Engine& engine, const Request& request);
  // Submits the request, and returns its sequences' ids for Engine::cancel. If Engine::submit
  // throws, the exception passes on and `sink` is never called.
  static std::vector<SequenceId> start(Engine& engine, const Tokenizer& tokenizer, Request request,
                                       std::shared_ptr<AnswerSink> sink);

  Answer(const Tokenizer& tokenizer, Request request, std::shared_ptr<AnswerSink> sink);

  const std::string& id() const { return id_; }
  std::time_t created_at() const { return created_at_; }
  const Request& request() const { return request_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const StepDetails& details() const { return details_; }
  AnswerProgress progress() const;

  // The functions below are valid from `on_end` on. The outcome sums the choices' counts, and takes
  // the worst of their endings.
  const Outcome& outcome() const { return outcome_; }
  bool is_complete() const {
    return outcome_.ending == Ending::stop || outcome_.ending == Ending::length;
  }
  std::span<const Delta> choices() const { return choices_; }
  Json usage() const;
  Json steps() const;
  // The JSON reply to a request that does not stream. Building it may take seconds, so a sink
  // should keep the finished Answer and call this off the engine's thread.
  std::string result() const;
  // Logs one line of counts and times, without any text of the prompt or the answer.
  void log(const std::string& name) const;

 private:
  class ChoiceListener;

  void add_choices(size_t prompt_index, const std::shared_ptr<Answer>& self,
                   std::vector<Submission>& submissions);
  bool deliver(int64_t index, const Delta& delta);
  void end_choice(const Outcome& outcome);

  Request request_;  // its prompts are kept only to be echoed
  const Tokenizer& tokenizer_;
  const int64_t prompt_tokens_;
  const std::string id_;
  const std::time_t created_at_;
  std::shared_ptr<AnswerSink> sink_;  // released at the end
  std::vector<Delta> choices_;        // each choice's output; empty for a stream that is not stored
  std::vector<Progress> progress_;    // by choice
  int64_t num_generated_ = 0;
  int64_t num_ended_ = 0;
  Outcome outcome_{.ending = Ending::stop};
  StepDetails details_;
};

}  // namespace sfi
