#include "coordinator/api/api.h"

#include <nlohmann/json.hpp>

#include "common/log.h"
#include "common/utf8.h"
#include "coordinator/http/api_error.h"

namespace sfi {
namespace {

// If `path` matches `pattern`, returns the part that matches {id}. An id may contain slashes, as
// model names do.
std::optional<std::string> match(std::string_view pattern, std::string_view path) {
  constexpr std::string_view kId = "{id}";
  const size_t at = pattern.find(kId);
  if (at == std::string_view::npos)
    return pattern == path ? std::optional<std::string>("") : std::nullopt;
  const std::string_view suffix = pattern.substr(at + kId.size());
  if (path.size() <= at + suffix.size() || !path.starts_with(pattern.substr(0, at)) ||
      !path.ends_with(suffix))
    return std::nullopt;
  return percent_decoded(path.substr(at, path.size() - at - suffix.size()));
}

void answer_or_fail(const ApiRoute& route, const HttpRequest& request, HttpReply& reply,
                    const std::function<void()>& answer) {
  const auto fail = [&](HttpResponse response) {
    log_refusal(request, response);
    reply.send(route.reword(std::move(response)));
  };
  try {
    answer();
  } catch (const InputError& error) {
    fail(error_response(error));
  } catch (const PeerError& error) {
    fail(error_response(503, error.what()));
  } catch (const std::bad_alloc&) {
    fail(error_response(503, kOutOfMemory));
  } catch (const std::exception& error) {
    log_line(LogLevel::error, fmt::format("{} failed: {}", excerpt(request.path), error.what()));
    fail(error_response(500,
                        fmt::format("{}. This is a bug in sfi: please report it", error.what())));
  }
}

}  // namespace

Json parse_body(const Call& call, const JsonLimits& limits) {
  return parse_json(call.request.body, "the request body", limits);
}

// Returns the routes, one for each method, of the longest pattern that matches `path`.
std::vector<const ApiRoute*> Api::routes_for(const std::string& path) const {
  std::vector<const ApiRoute*> found;
  for (const ApiRoute& route : routes_) {
    if (!match(route.path, path)) continue;
    if (!found.empty() && route.path.size() > found.front()->path.size()) found.clear();
    if (found.empty() || route.path == found.front()->path) found.push_back(&route);
  }
  return found;
}

const ApiRoute* Api::find_route(const HttpRequest& head) const {
  for (const ApiRoute* route : routes_for(head.path)) {
    if (route->method == (head.method == "HEAD" ? "GET" : head.method)) return route;
  }
  return nullptr;
}

HttpResponse Api::no_route(const HttpRequest& head) const {
  std::string list;
  for (const ApiRoute* route : routes_for(head.path)) list += fmt::format(", {}", route->method);
  if (list.empty()) {
    for (const ApiRoute& route : routes_) list += fmt::format(", {} {}", route.method, route.path);
    return error_response(404, fmt::format("there is no route {}; the routes are {}",
                                           excerpt(head.path), list.substr(2)));
  }
  HttpResponse response = error_response(405, fmt::format("{} takes {}, not {}", excerpt(head.path),
                                                          list.substr(2), excerpt(head.method)));
  response.headers["Allow"] = list.substr(2);
  return response;
}

std::optional<HttpResponse> Api::screen(const HttpRequest& head) const {
  const ApiRoute* route = find_route(head);
  if (auto response = access_.screen(head, route == nullptr ? Key::needed : route->key))
    return route == nullptr ? response : route->reword(*std::move(response));
  if (route == nullptr) return no_route(head);
  return std::nullopt;
}

std::map<std::string, std::string> Api::extra_headers(const HttpRequest& head) const {
  return access_.cors_headers(head);
}

void Api::call_route(const std::shared_ptr<const HttpRequest>& request,
                     const std::shared_ptr<HttpReply>& reply, bool may_convert) {
  const ApiRoute& route = *find_route(*request);
  const std::stop_token stop = stopping_.get_token();
  const auto post = [&](TaskQueue& queue, const char* awaited, std::function<void()> work) {
    constexpr size_t kMostWaiting = 256;
    const Tenant tenant = access_.tenant_of(*request);
    if (queue.num_waiting(tenant) >= kMostWaiting)
      throw InputError(fmt::format("too many requests wait for their {}: try again later", awaited),
                       "", "queue_full");
    const auto has_left = std::make_shared<std::atomic<bool>>(false);
    reply->on_abandoned([has_left] { *has_left = true; });
    queue.post(tenant, [&route, head = HttpRequest{request->method, request->path}, reply, has_left,
                        stop, work = std::move(work)] {
      if (!*has_left && !stop.stop_requested()) answer_or_fail(route, head, *reply, work);
    });
  };
  const auto defer = [&](std::function<void()> work) {
    post(deferred_, "grammars", std::move(work));
  };
  const auto move_on = [&] {
    if (!may_convert)
      post(converting_, "files", [this, request, reply] { call_route(request, reply, true); });
    return !may_convert;
  };
  answer_or_fail(route, *request, *reply, [&] {
    route.answer(
        {*request, *match(route.path, request->path), reply, access_, defer, move_on, stop});
  });
}

}  // namespace sfi
