// The HTTP types that the API uses, independent of the library that implements the server.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "common/clock.h"
#include "common/sizes.h"
#include "coordinator/http/peer.h"

namespace sfi {

// What a plus sign in a query stands for.
enum class Plus : uint8_t { is_space, is_itself };

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string query;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string body;
  std::shared_ptr<Peer> peer;

  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string() : found->second;
  }
  std::optional<std::string> parameter(std::string_view name, Plus plus = Plus::is_space) const;
};

struct HttpResponse {
  unsigned status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
};

std::string percent_decoded(std::string_view text);

// The status and headers that start a stream of server-sent events.
HttpResponse event_stream_head();

// The reply to one request. It is thread-safe, never blocks, and does nothing once the client has
// left. Call either `send` once, or `begin_stream`, any number of `write`s and `end_stream`.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  virtual void send(HttpResponse response) = 0;
  // Like `send`, for a response that is slow to build: `make` runs on one of the server's threads.
  virtual void send_later(std::function<HttpResponse()> make) = 0;
  virtual void begin_stream(HttpResponse head) = 0;
  virtual void write(const std::string& bytes) = 0;
  virtual void end_stream() = 0;
  // `callback` runs once if the client leaves before the reply ends, immediately if it already has.
  virtual void on_abandoned(std::function<void()> callback) = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Called before the body is read. If it returns a response, `handle` is not called.
  virtual std::optional<HttpResponse> screen(const HttpRequest& head) const = 0;
  // Headers to add to any response to this request.
  virtual std::map<std::string, std::string> extra_headers(const HttpRequest& head) const = 0;
  // Whether the request is quick enough for the network's thread. Others go to a thread pool.
  virtual bool is_instant(const HttpRequest& request) const = 0;
  // Whether the request is answered even when there are too many connections.
  virtual bool is_monitoring(const HttpRequest& head) const = 0;
  // The body counts towards `max_pending_bytes` for as long as `request` is held.
  virtual void handle(const std::shared_ptr<const HttpRequest>& request,
                      const std::shared_ptr<HttpReply>& reply) = 0;
};

struct HttpLimits {
  int64_t max_body_bytes = 256 * kMiB;
  int64_t max_pending_bytes = kGiB;  // bodies being read or parsed, across connections
  int64_t max_connections = 1000;
  int64_t max_unsent_bytes = 64 * kMiB;  // of one stream
  double request_timeout = 300;          // seconds to send a request, or to take part of a reply

  int64_t largest_body() const { return std::min(max_body_bytes, max_pending_bytes); }
};

}  // namespace sfi
