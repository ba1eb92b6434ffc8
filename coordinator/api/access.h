// Who may use the server.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/http/http.h"

namespace sfi {

enum class Key : uint8_t { needed, not_needed };

struct AccessRules {
  std::string api_key;               // empty if none is needed
  std::vector<std::string> origins;  // other sites whose pages may call, or "*"
  std::vector<std::string> hosts;    // other names of a loopback server, or "*"
  bool loopback = true;

  // A refusal, or the answer to a browser's preflight.
  std::optional<HttpResponse> screen(const HttpRequest& head, Key key) const;
  std::map<std::string, std::string> cors_headers(const HttpRequest& head) const;
};

}  // namespace sfi
