#include "coordinator/http/http_server.h"

#include <malloc.h>
#include <sys/resource.h>

#include "coordinator/http/http_connection.h"
// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on

#include "common/error.h"

namespace sfi {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

constexpr auto kPollInterval = std::chrono::milliseconds(100);
constexpr Seconds kFlushTime{3};
constexpr size_t kPoolThreads = 4;

// The usual soft limit of 1024 descriptors would run out before `max_connections` does.
void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Left alone, glibc raises both after one large reply, and each thread then keeps up to 64 MiB.
void fix_allocator_thresholds() {
  ::mallopt(M_MMAP_THRESHOLD, 512 * kKiB);
  ::mallopt(M_TRIM_THRESHOLD, 512 * kKiB);
}

}  // namespace

struct HttpServer::State {
  void accept() {
    acceptor.async_accept([this](boost::system::error_code error, tcp::socket socket) {
      if (!acceptor.is_open()) return;
      if (!error) {
        start_connection(std::move(socket), shared);
        accept();
        return;
      }
      pause.expires_after(kPollInterval);  // out of descriptors, most likely
      pause.async_wait([this](boost::system::error_code) { accept(); });
    });
  }

  HttpShared shared;
  asio::io_context network{1};
  tcp::acceptor acceptor{network};
  asio::steady_timer pause{network};
  tcp::endpoint endpoint;
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : state_(std::make_unique<State>()) {
  state_->shared.limits = limits;
  raise_descriptor_limit();
  try {
    tcp::resolver resolver(state_->network);
    const auto found = resolver.resolve(host, std::to_string(port), tcp::resolver::passive);
    const auto ipv4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    const tcp::endpoint wanted = *(ipv4 == found.end() ? found.begin() : ipv4);
    state_->acceptor.open(wanted.protocol());
    state_->acceptor.set_option(tcp::acceptor::reuse_address(true));
    state_->acceptor.bind(wanted);
    state_->endpoint = state_->acceptor.local_endpoint();
  } catch (const boost::system::system_error& error) {
    refuse("cannot listen on {} port {}: {}. Choose another --host or --port", host, port,
           error.code().message());
  }
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const asio::ip::address address = state_->endpoint.address();
  return fmt::format("http://{}:{}",
                     address.is_v6() ? "[" + address.to_string() + "]" : address.to_string(),
                     state_->endpoint.port());
}

int HttpServer::port() const { return state_->endpoint.port(); }

bool HttpServer::is_loopback() const { return state_->endpoint.address().is_loopback(); }

void HttpServer::listen() {
  try {
    state_->acceptor.listen();
  } catch (const boost::system::system_error& error) {
    refuse("cannot listen on {}: {}. Choose another --host or --port", url(),
           error.code().message());
  }
}

void HttpServer::run(HttpHandler& handler, const std::function<bool()>& should_stop,
                     const std::function<void()>& on_stop) {
  asio::thread_pool small_bodies(kPoolThreads);
  asio::thread_pool large_bodies(kPoolThreads);
  fix_allocator_thresholds();
  asio::thread_pool replies(kPoolThreads);
  state_->shared.replies = &replies;
  state_->shared.handler = &handler;
  state_->shared.small_bodies = &small_bodies;
  state_->shared.large_bodies = &large_bodies;
  state_->accept();
  while (!should_stop()) state_->network.run_for(kPollInterval);
  state_->acceptor.close();
  on_stop();
  const Clock::time_point start = Clock::now();
  while (state_->shared.open_replies > 0 && Clock::now() - start < kFlushTime) {
    state_->network.run_for(std::chrono::milliseconds(10));
  }
}

}  // namespace sfi
