// Responses in JSON, and errors in OpenAI's shape.
#pragma once

#include <string>

#include "common/error.h"
#include "common/json.h"
#include "coordinator/http/http.h"

namespace sfi {

inline constexpr const char* kOutOfMemory =
    "the server has no memory left for this request: ask for less, or try again later";

HttpResponse json_response(const Json& body);
HttpResponse json_text_response(std::string text, unsigned status = 200);

HttpResponse error_response(unsigned status, const std::string& message,
                            const std::string& field = {}, const std::string& code = {});

HttpResponse error_response(const InputError& error);

// Logs only the route and the status, because an error's message may quote the request's text.
void log_refusal(const HttpRequest& request, const HttpResponse& response);

// A 429 that says when to try again.
HttpResponse busy_response(const std::string& message);

}  // namespace sfi
