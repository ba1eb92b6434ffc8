#pragma once

#include <vector>

#include "common/json.h"
#include "common/task_queue.h"
#include "coordinator/api/access.h"

namespace sfi {

// One request to a route.
struct Call {
  const HttpRequest& request;
  std::string id;  // the part of the path that matches the route's {id}
  std::shared_ptr<HttpReply> reply;
  const AccessRules& access;
  // Goes on with slow work on another thread, in turn, unless the client has left by then. The work
  // must answer or throw, as a handler does.
  std::function<void(std::function<void()>)> defer;
  // A handler calls this before it converts a file, which may take a minute. If the result is true,
  // the handler must return: it is called again in turn on another thread, where the result is
  // false.
  std::function<bool()> moves_to_converting_thread;
  std::stop_token stop;  // set when the server stops

  Tenant tenant() const { return access.tenant_of(request); }
};

struct ApiRoute {
  std::string_view method;
  std::string_view path;
  // The handler. It must answer through the call's reply, or throw.
  std::function<void(const Call&)> answer;
  Key key = Key::needed;
  // Rewrites the route's errors, for clients that expect a shape other than OpenAI's.
  std::function<HttpResponse(HttpResponse)> reword = std::identity();
};

// Screens requests, finds their routes, and turns exceptions into errors.
class Api : public HttpHandler {
 public:
  explicit Api(AccessRules access) : access_(std::move(access)) {}
  Api(const Api&) = delete;
  Api& operator=(const Api&) = delete;
  ~Api() override { stopping_.request_stop(); }

  // Call this only before the server starts.
  void add(const std::vector<ApiRoute>& routes) {
    routes_.insert(routes_.end(), routes.begin(), routes.end());
  }

  std::optional<HttpResponse> screen(const HttpRequest& head) const override;
  std::map<std::string, std::string> extra_headers(const HttpRequest& head) const override;
  bool is_instant(const HttpRequest& request) const override { return request.path == "/health"; }
  bool is_monitoring(const HttpRequest& head) const override {
    return head.method != "POST" && (head.path == "/health" || head.path == "/metrics");
  }
  void handle(const std::shared_ptr<const HttpRequest>& request,
              const std::shared_ptr<HttpReply>& reply) override {
    call_route(request, reply, false);
  }

 private:
  std::vector<const ApiRoute*> routes_for(const std::string& path) const;
  const ApiRoute* find_route(const HttpRequest& head) const;
  HttpResponse no_route(const HttpRequest& head) const;
  void call_route(const std::shared_ptr<const HttpRequest>& request,
                  const std::shared_ptr<HttpReply>& reply, bool may_convert);

  AccessRules access_;
  std::vector<ApiRoute> routes_;
  std::stop_source stopping_;
  TaskQueue deferred_;
  TaskQueue converting_;  // its tasks may defer work, so it ends first
};

// Ignores the content type, because `curl -d` labels JSON as form data.
Json parse_body(const Call& call, const JsonLimits& limits);

}  // namespace sfi
