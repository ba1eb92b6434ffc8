#pragma once

#include <functional>
#include <memory>
#include <string>

#include "coordinator/http/http.h"

namespace sfi {

class HttpServer {
 public:
  // Binds the port, so that a conflict is found before the model loads. Port 0 picks a free one.
  // Throws InputError.
  HttpServer(const std::string& host, int port, const HttpLimits& limits);
  ~HttpServer();

  std::string url() const;
  int port() const;
  bool is_loopback() const;

  // Starts to accept connections, which are refused until then. Throws InputError.
  void listen();

  // Serves on the calling thread until `should_stop`, which it polls. Then it calls `on_stop`,
  // which must end every open reply, and gives those a moment to be sent.
  void run(HttpHandler& handler, const std::function<bool()>& should_stop,
           const std::function<void()>& on_stop);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sfi
