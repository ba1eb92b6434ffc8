#pragma once

#include "coordinator/api/answers/answer.h"
#include "coordinator/http/http.h"

namespace sfi {

// Runs a request and sends its answer, whole or as a stream. A client that leaves cancels it.
// Throws as Engine::submit does, before anything has been sent.
void answer_over_http(Engine& engine, const Tokenizer& tokenizer, Request request,
                      const std::shared_ptr<HttpReply>& reply);

}  // namespace sfi
