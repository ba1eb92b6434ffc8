#include "coordinator/api/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>

#include "common/utf8.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

bool lists(const std::vector<std::string>& allowed, const std::string& value) {
  return std::ranges::any_of(allowed, [&](const std::string& entry) {
    return entry == "*" || ::strcasecmp(entry.c_str(), value.c_str()) == 0;
  });
}

std::string without_port(const std::string& host) {
  if (host.starts_with('[')) return host.substr(1, host.find(']') - 1);
  return host.substr(0, host.find(':'));
}

// Guards against DNS rebinding: another site can point its own name at this machine, but not these.
bool is_local_name(const std::string& name) {
  in6_addr address{};
  return name.empty() || lists({"localhost"}, name) || name.ends_with(".localhost") ||
         ::inet_pton(AF_INET, name.c_str(), &address) == 1 ||
         ::inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

bool is_same_key(std::string_view given, const std::string& key) {
  return given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
}

std::string bearer_token(const HttpRequest& head) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string authorization = head.header("authorization");
  return ::strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) == 0
             ? authorization.substr(kScheme.size())
             : "";
}

// Anthropic's clients may send both headers, with a placeholder in either.
std::optional<Tenant> tenant_with_key(const std::map<std::string, Tenant>& keys,
                                      const HttpRequest& head) {
  std::optional<Tenant> found;
  for (const std::string& given : {head.header("x-api-key"), bearer_token(head)}) {
    for (const auto& [key, tenant] : keys) {
      if (is_same_key(given, key)) found = tenant;
    }
  }
  return found;
}

}  // namespace

// Without API keys, each Unix user of this machine is a tenant, and all remote clients share one.
Tenant AccessRules::tenant_of(const HttpRequest& request) const {
  if (const std::optional<Tenant> tenant = tenant_with_key(keys, request)) return *tenant;
  const std::optional<uid_t> user = request.peer->local_user();
  if (!user) return sha256("remote");
  return *user == ::geteuid() ? Tenant{} : sha256(fmt::format("user:{}", *user));
}

std::optional<HttpResponse> AccessRules::screen(const HttpRequest& head, Key key) const {
  const std::string host = head.header("host");
  const std::string name = without_port(host);
  if (loopback && !is_local_name(name) && !lists(hosts, name)) {
    return error_response(403, fmt::format("the Host '{}' is not this machine: start the server "
                                           "with --allow-host to accept it",
                                           excerpt(name)));
  }
  const std::string origin = head.header("origin");
  // The scheme is https when a proxy stands in front of the server.
  const bool is_own = origin == "http://" + host || origin == "https://" + host;
  if (!origin.empty() && !is_own && !lists(origins, origin)) {
    return error_response(403, fmt::format("the Origin '{}' is another site: start the server with "
                                           "--allow-origin to accept it",
                                           excerpt(origin)));
  }
  if (head.method == "OPTIONS") {
    return HttpResponse{200,
                        {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                         {"Access-Control-Allow-Headers", "Authorization, *"}}};
  }
  if (!keys.empty() && key == Key::needed && !tenant_with_key(keys, head)) {
    HttpResponse response = error_response(401,
                                           "the API key is missing or wrong: send it as "
                                           "'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                                           "", "invalid_api_key");
    response.headers["WWW-Authenticate"] = "Bearer";
    return response;
  }
  return std::nullopt;
}

std::map<std::string, std::string> AccessRules::cors_headers(const HttpRequest& head) const {
  const std::string origin = head.header("origin");
  if (origin.empty() || !lists(origins, origin)) return {};
  return {{"Access-Control-Allow-Origin", origin}, {"Vary", "Origin"}};
}

}  // namespace sfi
