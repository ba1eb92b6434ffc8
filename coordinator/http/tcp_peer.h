#pragma once

// Boost 1.81's awaitable.hpp uses std::exchange without including this.
#include <utility>

#include <boost/asio/ip/tcp.hpp>
#include <memory>

#include "coordinator/http/peer.h"

namespace sfi {

std::shared_ptr<Peer> peer_of(const boost::asio::ip::tcp::socket& socket);

}  // namespace sfi
