#pragma once

// Boost 1.81's awaitable.hpp uses std::exchange without including this.
#include <utility>

#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/thread_pool.hpp>

#include "coordinator/http/http.h"

namespace sfi {

// The state that a server's connections share. It must outlive them.
struct HttpShared {
  HttpLimits limits;
  HttpHandler* handler = nullptr;
  // Small requests have threads of their own, so that they never wait behind huge ones.
  boost::asio::thread_pool* small_bodies = nullptr;
  boost::asio::thread_pool* large_bodies = nullptr;
  boost::asio::thread_pool* replies = nullptr;
  std::atomic<int64_t> connections = 0;
  std::atomic<int64_t> open_replies = 0;
  std::atomic<int64_t> pending_bytes = 0;
};

// Serves requests on the socket's executor, which has one thread, until either side closes.
void start_connection(boost::asio::ip::tcp::socket socket, HttpShared& shared);

}  // namespace sfi
