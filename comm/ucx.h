// UCP tagged messages. Failures to start are InputErrors; later ones are PeerErrors.
#pragma once

#include <ucp/api/ucp.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/transport.h"

namespace sfi {

// A context with one worker, and an endpoint to each other rank. One thread at a time may use it.
class UcxWorker {
 public:
  enum class Waiting : uint8_t { polls, sleeps };

  UcxWorker(int rank, Waiting waiting);

  std::string address() const;
  void connect(const std::vector<std::string>& addresses);
  // As in "rc_mlx5/mlx5_0:1, tcp/eth0".
  std::string name_transports(int peer) const;

  // Starts to close the endpoints. Both ends must call `progress` until `is_closed`.
  void close();
  bool is_closed();
  bool progress() { return ucp_worker_progress(worker_.get()) != 0; }

  // An operation in flight. Its buffer must outlive it.
  class Request {
   public:
    Request(ucs_status_ptr_t pointer, int peer);
    bool is_done() const;

   private:
    std::unique_ptr<void, decltype(&ucp_request_free)> handle_{nullptr, ucp_request_free};
    int peer_;
  };

  Request send(int peer, std::span<const std::byte> bytes);
  Request receive(int peer, std::span<std::byte> bytes);

  ucp_worker_h get() const { return worker_.get(); }

 private:
  int rank_;
  std::unique_ptr<ucp_context, decltype(&ucp_cleanup)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_{nullptr, ucp_worker_destroy};
  std::vector<ucp_ep_h> endpoints_;
  std::vector<ucs_status_ptr_t> closing_;
};

// `worker` sleeps, and outlives the transport. `chore` runs before each sleep, and returns the
// longest that the sleep may last.
std::unique_ptr<ControlTransport> make_ucx_control(UcxWorker& worker,
                                                   std::function<Seconds()> chore);

}  // namespace sfi
