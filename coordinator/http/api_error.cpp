#include "coordinator/http/api_error.h"

#include <nlohmann/json.hpp>

#include "common/log.h"
#include "common/utf8.h"

namespace sfi {
namespace {

const char* error_type(unsigned status) {
  if (status >= 500) return "server_error";
  return status == 429 ? "rate_limit_error" : "invalid_request_error";
}

unsigned status_of(const std::string& code) {
  if (code.ends_with("_not_found")) return 404;
  if (code == "unknown_user") return 403;
  if (code == "idempotency_key_reused") return 409;
  if (code == "storage_full") return 507;
  return code == "storage_failed" ? 500 : 400;
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

HttpResponse json_response(const Json& body) { return json_text_response(dump_json(body)); }

HttpResponse json_text_response(std::string text, unsigned status) {
  return {status, {{"Content-Type", "application/json"}}, std::move(text)};
}

HttpResponse error_response(unsigned status, const std::string& message, const std::string& field,
                            const std::string& code) {
  HttpResponse response = json_response({{"error",
                                          {{"message", message},
                                           {"type", error_type(status)},
                                           {"param", or_null(field)},
                                           {"code", or_null(code)}}}});
  response.status = status;
  if (status == 429 || status == 503) response.headers["Retry-After"] = "5";
  return response;
}

HttpResponse error_response(const InputError& error) {
  if (error.code() == "queue_full") return busy_response(error.what());
  return error_response(status_of(error.code()), error.what(), error.field(), error.code());
}

void log_refusal(const HttpRequest& request, const HttpResponse& response) {
  if (response.status < 400) return;
  const std::string route =
      request.method.empty() ? "a request" : excerpt(request.method) + " " + excerpt(request.path);
  log_info("{}: refused with {}", route, response.status);
}

HttpResponse busy_response(const std::string& message) {
  return error_response(429, message, "", "server_busy");
}

}  // namespace sfi
