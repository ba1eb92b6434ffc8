// Who may use the server.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/http/http.h"
#include "kvstore/page_name.h"

namespace sfi {

enum class Key : uint8_t { needed, not_needed };

struct AccessRules {
  std::map<std::string, Tenant> keys;  // API keys; empty if the server needs none
  std::vector<std::string> origins;    // other sites whose pages may call, or "*"
  std::vector<std::string> hosts;      // other names of a loopback server, or "*"
  bool loopback = true;

  // Returns a refusal or the reply to a CORS preflight, or nothing if the request may proceed.
  std::optional<HttpResponse> screen(const HttpRequest& head, Key key) const;
  // The tenant of a request that passed `screen` with Key::needed. Finding a local client's user
  // may read a file. Throws InputError.
  Tenant tenant_of(const HttpRequest& request) const;
  std::map<std::string, std::string> cors_headers(const HttpRequest& head) const;
};

}  // namespace sfi
