#pragma once

#include "coordinator/api/answers/answer.h"
#include "coordinator/http/http.h"

namespace sfi {

// Called on the engine's thread with a complete answer. The reply ends once it has called `end`,
// which it may do on any thread.
using BeforeEnd = std::function<void(const Answer& answer, std::function<void()> end)>;

// Runs a request and sends its answer, whole or as a stream. A client that leaves cancels it.
// Throws as Engine::submit does, before anything has been sent.
void answer_over_http(Engine& engine, const Tokenizer& tokenizer, Request request,
                      const std::shared_ptr<HttpReply>& reply, const BeforeEnd& before_end = {});

}  // namespace sfi
