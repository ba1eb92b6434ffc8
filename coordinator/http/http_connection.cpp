#include "coordinator/http/http_connection.h"

#include <fmt/chrono.h>
#include <malloc.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>

#include "common/utf8.h"
#include "coordinator/http/api_error.h"
#include "coordinator/http/reply_queue.h"
#include "coordinator/http/tcp_peer.h"

namespace sfi {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

constexpr uint32_t kMaxHeaderBytes = 64 * kKiB;
constexpr int64_t kLargeBodyBytes = 256 * kKiB;
constexpr double kLingerSeconds = 5;
constexpr std::string_view kEveryResponseStarts = "HTTP/1.1 ";

// A share of a counter, given back on destruction.
class Share {
 public:
  explicit Share(std::atomic<int64_t>& counter, int64_t amount = 0) : counter_(counter) {
    grow_to(amount);
  }
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { counter_ -= amount_; }

  void grow_to(int64_t amount) { counter_ += amount - std::exchange(amount_, amount); }

 private:
  std::atomic<int64_t>& counter_;
  int64_t amount_ = 0;
};

struct Incoming {
  explicit Incoming(HttpShared& shared) : bytes(shared.pending_bytes) {}
  HttpRequest request;
  Share bytes;
};

HttpRequest to_request(const Parser& parser) {
  std::string target(parser.get().target());
  std::optional<std::string> authority;  // of a target in absolute form, as proxies are sent
  if (const size_t scheme = target.find("://");
      !target.starts_with('/') && scheme != std::string::npos) {
    const size_t end = std::min(target.find_first_of("/?", scheme + 3), target.size());
    authority = target.substr(scheme + 3, end - scheme - 3);
    target.erase(0, end);
    if (!target.starts_with('/')) target.insert(0, "/");
  }
  const size_t mark = target.find('?');
  HttpRequest request{std::string(parser.get().method_string()), target.substr(0, mark),
                      mark == std::string::npos ? "" : target.substr(mark + 1)};
  for (const auto& field : parser.get()) {
    request.headers.emplace(ascii_lower(field.name_string()), field.value());
  }
  if (authority) request.headers["host"] = *authority;
  return request;
}

// The allocator would keep what a large body or reply took, once for each thread of the pools.
void give_back_memory_after(size_t num_bytes) {
  if (std::cmp_greater_equal(num_bytes, kLargeBodyBytes)) ::malloc_trim(0);
}

// GCC 12 destroys some temporaries in a co_await expression twice, so none here owns memory.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, HttpShared& shared)
      : shared_(shared), counted_(shared.connections, 1), socket_(std::move(socket)) {
    error_code ignored;
    (void)socket_.set_option(tcp::no_delay(true), ignored);
    (void)socket_.set_option(tcp::socket::keep_alive(true), ignored);
    buffer_.reserve(kMaxHeaderBytes);  // Beast reads no more at once than the buffer has room for
  }

  // A failed write throws, which ends the connection.
  static awaitable<void> run(std::shared_ptr<Connection> self) {
    while (self->keep_alive_) co_await self->serve_one();
  }

 private:
  // Makes the pending read or write fail after `seconds`.
  void set_deadline(double seconds) {
    timed_out_ = false;
    deadline_.expires_after(std::chrono::duration_cast<Clock::duration>(Seconds(seconds)));
    deadline_.async_wait([weak = weak_from_this()](error_code error) {
      const std::shared_ptr<Connection> self = weak.lock();
      if (error || !self || self->deadline_.expiry() > Clock::now()) return;
      self->timed_out_ = true;
      (void)self->socket_.cancel(error);
    });
  }
  void clear_deadline() { deadline_.expires_at(Clock::time_point::max()); }

  awaitable<void> serve_one() {
    auto incoming = std::make_shared<Incoming>(shared_);
    const std::optional<HttpResponse> early = co_await read_request(*incoming);
    if (early) {
      log_refusal(incoming->request, *early);
      co_await answer_and_close(*early);
    } else if (!incoming->request.method.empty()) {
      co_await answer(incoming);
    }
  }

  HttpResponse read_failure(error_code error) const {
    if (error == http::error::body_limit) {
      return error_response(
          413,
          fmt::format("the body is over the limit of {} (--max-body-size and --max-pending-size)",
                      format_bytes(shared_.limits.largest_body())));
    }
    if (error == http::error::header_limit) {
      return error_response(
          431, fmt::format("the headers are over the limit of {}: send fewer or shorter ones",
                           format_bytes(kMaxHeaderBytes)));
    }
    if (timed_out_) {
      return error_response(408, fmt::format("the request took over {:g} s to arrive "
                                             "(--request-timeout)",
                                             shared_.limits.request_timeout));
    }
    return error_response(400, "this is not a valid HTTP request: " + error.message());
  }

  // Some clients send one after a body. A read that fails throws, which ends the connection.
  awaitable<void> skip_empty_lines() {
    while (true) {
      const std::string_view bytes(static_cast<const char*>(buffer_.data().data()), buffer_.size());
      buffer_.consume(std::min(bytes.find_first_not_of("\r\n"), bytes.size()));
      if (buffer_.size() > 0) co_return;
      buffer_.commit(
          co_await socket_.async_read_some(buffer_.prepare(kMaxHeaderBytes), use_awaitable));
    }
  }

  // Returns a response if the request goes no further, and leaves it empty if none came.
  awaitable<std::optional<HttpResponse>> read_request(Incoming& incoming) {
    const HttpLimits& limits = shared_.limits;
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(limits.largest_body());
    keep_alive_ = false;
    head_only_ = false;
    has_written_ = false;
    sent_early_ = 0;
    extra_headers_.clear();
    error_code error;
    auto into_error = asio::redirect_error(use_awaitable, error);
    const bool too_many = shared_.connections > limits.max_connections && first_request_;
    first_request_ = false;
    set_deadline(too_many ? kLingerSeconds : limits.request_timeout);
    co_await skip_empty_lines();
    co_await http::async_read_header(socket_, buffer_, parser, into_error);
    if (error && !parser.got_some()) co_return std::nullopt;
    if (error) co_return read_failure(error);
    incoming.request = to_request(parser);
    incoming.request.peer = peer_;
    if (too_many && !shared_.handler->is_monitoring(incoming.request)) {
      co_return busy_response(
          fmt::format("{} connections are open, which is the limit "
                      "(--max-connections)",
                      limits.max_connections));
    }

    head_only_ = incoming.request.method == "HEAD";
    chunked_ = parser.get().version() >= 11;
    extra_headers_ = shared_.handler->extra_headers(incoming.request);
    if (auto response = shared_.handler->screen(incoming.request)) co_return response;
    if (boost::beast::iequals(incoming.request.header("expect"), "100-continue")) {
      constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
      co_await asio::async_write(socket_, asio::buffer(kContinue), use_awaitable);
    }
    while (!parser.is_done()) {
      co_await http::async_read_some(socket_, buffer_, parser, into_error);
      if (error) co_return read_failure(error);
      incoming.bytes.grow_to(std::ssize(parser.get().body()));
      if (shared_.pending_bytes > limits.max_pending_bytes) {
        co_return busy_response(
            fmt::format("requests being read hold over {}, which is the limit "
                        "(--max-pending-size)",
                        format_bytes(limits.max_pending_bytes)));
      }
    }
    clear_deadline();
    keep_alive_ = parser.keep_alive() && chunked_ && !too_many;
    incoming.request.body = std::move(parser.get().body());
    co_return std::nullopt;
  }

  // Closing with input unread would reset the connection, and the client could lose the response.
  awaitable<void> answer_and_close(const HttpResponse& response) {
    const std::string bytes = head_text(response, false) + (head_only_ ? "" : response.body);
    co_await write(bytes);
    socket_.shutdown(tcp::socket::shutdown_send);
    set_deadline(kLingerSeconds);
    while (!timed_out_) {
      co_await socket_.async_read_some(buffer_.prepare(kMaxHeaderBytes), use_awaitable);
    }
  }

  // The handler takes `incoming`, so that the body is freed as soon as it has been read.
  awaitable<void> answer(std::shared_ptr<Incoming>& incoming) {
    const Share open(shared_.open_replies, 1);
    const auto wake = [weak = weak_from_this(), executor = socket_.get_executor()] {
      asio::post(executor, [weak] {
        if (const std::shared_ptr<Connection> self = weak.lock()) self->wakeup_.cancel();
      });
    };
    const auto queue = std::make_shared<ReplyQueue>(wake, shared_.limits.max_unsent_bytes);
    const std::unique_ptr<ReplyQueue, void (*)(ReplyQueue*)> abandon_on_exit(
        queue.get(), [](ReplyQueue* leaving) { leaving->abandon(); });
    dispatch(std::move(incoming), queue);
    watch_for_close(queue);

    size_t body_bytes = 0;
    for (bool ended = false; !ended;) {
      ReplyQueue::Pending pending = queue->take();
      if (pending.head) body_bytes = pending.head->body.size();
      ended = pending.ended || pending.abandoned;
      if (pending.abandoned) keep_alive_ = false;
      if (pending.make) make_elsewhere(std::move(pending.make), queue);
      const std::string bytes = frame(pending);
      if (!bytes.empty()) {
        has_written_ = true;
        co_await write(std::string_view(bytes).substr(std::exchange(sent_early_, 0)));
        if (pending.head && !head_only_) co_await write(pending.head->body);
      } else if (!ended) {
        error_code woken;
        wakeup_.expires_at(Clock::time_point::max());
        co_await wakeup_.async_wait(asio::redirect_error(use_awaitable, woken));
      }
    }
    socket_.cancel();  // the watch
    // The body itself may have lain among the small blocks, and is free only now.
    if (std::cmp_greater_equal(body_bytes, kLargeBodyBytes))
      asio::post(*shared_.replies, [body_bytes] { give_back_memory_after(body_bytes); });
  }

  void dispatch(std::shared_ptr<Incoming> incoming, const std::shared_ptr<HttpReply>& reply) const {
    if (shared_.handler->is_instant(incoming->request)) {
      shared_.handler->handle({incoming, &incoming->request}, reply);
      return;
    }
    const bool is_small = std::ssize(incoming->request.body) < kLargeBodyBytes;
    asio::post(is_small ? *shared_.small_bodies : *shared_.large_bodies,
               [handler = shared_.handler, incoming = std::move(incoming), reply]() mutable {
                 const size_t num_bytes = incoming->request.body.size();
                 handler->handle({incoming, &incoming->request}, reply);
                 incoming.reset();
                 give_back_memory_after(num_bytes);
               });
  }

  void make_elsewhere(std::function<HttpResponse()> make,
                      const std::shared_ptr<HttpReply>& reply) const {
    asio::post(*shared_.replies, [make = std::move(make), reply]() mutable {
      try {
        HttpResponse response = make();
        make = nullptr;
        give_back_memory_after(response.body.size());
        reply->send(std::move(response));
      } catch (const std::bad_alloc&) {
        reply->send(error_response(503, kOutOfMemory));
      }
    });
  }

  // A socket that is readable with nothing to read was closed by the client.
  void watch_for_close(const std::shared_ptr<ReplyQueue>& queue) {
    socket_.async_wait(tcp::socket::wait_read, [weak = weak_from_this(), queue](error_code error) {
      const std::shared_ptr<Connection> self = weak.lock();
      if (error || !self) return;
      char byte = 0;
      const ssize_t count =
          ::recv(self->socket_.native_handle(), &byte, 1, MSG_PEEK | MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) {
        self->watch_for_close(queue);
      } else if (count == 0) {
        self->probe(queue);
      } else if (count < 0) {
        queue->abandon();
      }
    });
  }

  // A client that has only shut its sending side still wants the reply. One that has gone answers
  // any byte with a reset, so the start that all responses share is sent ahead. A stream that has
  // begun sends bytes of its own. If the client closes later, keep-alive probes get the reset, once
  // its system has dropped the socket.
  void probe(const std::shared_ptr<ReplyQueue>& queue) {
    constexpr int kProbeSeconds = 5;
    for (const int option : {TCP_KEEPIDLE, TCP_KEEPINTVL})
      ::setsockopt(socket_.native_handle(), IPPROTO_TCP, option, &kProbeSeconds,
                   sizeof kProbeSeconds);
    if (!has_written_) {
      sent_early_ =
          std::max<ssize_t>(::send(socket_.native_handle(), kEveryResponseStarts.data(),
                                   kEveryResponseStarts.size(), MSG_DONTWAIT | MSG_NOSIGNAL),
                            0);
    }
    socket_.async_wait(tcp::socket::wait_error, [queue](error_code error) {
      if (!error) queue->abandon();
    });
  }

  std::string head_text(const HttpResponse& response, bool streams) const {
    const std::string reason(http::obsolete_reason(static_cast<http::status>(response.status)));
    std::string text =
        fmt::format("{}{} {}\r\nDate: {:%a, %d %b %Y %H:%M:%S} GMT\r\n", kEveryResponseStarts,
                    response.status, reason, fmt::gmtime(std::time(nullptr)));
    for (const auto* headers : {&response.headers, &extra_headers_}) {
      for (const auto& [name, value] : *headers) text += fmt::format("{}: {}\r\n", name, value);
    }
    if (!keep_alive_) text += "Connection: close\r\n";
    if (!streams) text += fmt::format("Content-Length: {}\r\n", response.body.size());
    if (streams && chunked_) text += "Transfer-Encoding: chunked\r\n";
    return text + "\r\n";
  }

  // All but a whole response's body, which is too large to copy.
  std::string frame(const ReplyQueue::Pending& pending) const {
    std::string text;
    if (pending.head) text = head_text(*pending.head, pending.streams);
    if (head_only_) return text;
    if (!pending.streams || !chunked_) return text + pending.bytes;
    if (!pending.bytes.empty())
      text += fmt::format("{:x}\r\n{}\r\n", pending.bytes.size(), pending.bytes);
    return pending.ended ? text + "0\r\n\r\n" : text;
  }

  awaitable<void> write(std::string_view rest) {
    while (!rest.empty()) {
      set_deadline(shared_.limits.request_timeout);
      rest.remove_prefix(co_await socket_.async_write_some(asio::buffer(rest), use_awaitable));
    }
    clear_deadline();
  }

  HttpShared& shared_;
  Share counted_;
  tcp::socket socket_;
  std::shared_ptr<Peer> peer_ = peer_of(socket_);
  asio::steady_timer deadline_{socket_.get_executor()};
  asio::steady_timer wakeup_{socket_.get_executor()};
  boost::beast::flat_buffer buffer_;
  bool first_request_ = true;
  bool timed_out_ = false;

  // Of the present request.
  bool keep_alive_ = true;
  bool head_only_ = false;
  bool chunked_ = true;
  bool has_written_ = false;
  size_t sent_early_ = 0;  // bytes of the response
  std::map<std::string, std::string> extra_headers_;
};

}  // namespace

void start_connection(tcp::socket socket, HttpShared& shared) {
  const auto executor = socket.get_executor();
  asio::co_spawn(executor, Connection::run(std::make_shared<Connection>(std::move(socket), shared)),
                 asio::detached);
}

}  // namespace sfi
