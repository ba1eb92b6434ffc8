#include "coordinator/http/tcp_peer.h"

#include <fmt/ranges.h>

#include <bit>
#include <fstream>
#include <sstream>

#include "common/error.h"

namespace sfi {
namespace {

namespace ip = boost::asio::ip;

ip::address without_mapping(const ip::address& address) {
  const bool is_mapped = address.is_v6() && address.to_v6().is_v4_mapped();
  return is_mapped ? ip::make_address_v4(ip::v4_mapped, address.to_v6()) : address;
}

// As the kernel's tables of sockets spell it: the address as 32-bit words in the host's order.
std::string spelled(const ip::tcp::endpoint& endpoint, bool as_v6) {
  const ip::address address = without_mapping(endpoint.address());
  const ip::address_v6 wide =
      address.is_v6() ? address.to_v6() : ip::make_address_v6(ip::v4_mapped, address.to_v4());
  const auto words = std::bit_cast<std::array<uint32_t, 4>>(wide.to_bytes());
  if (as_v6) return fmt::format("{:08X}:{:04X}", fmt::join(words, ""), endpoint.port());
  return address.is_v4() ? fmt::format("{:08X}:{:04X}", words[3], endpoint.port()) : "none";
}

class TcpPeer : public Peer {
 public:
  explicit TcpPeer(const ip::tcp::socket& socket) {
    boost::system::error_code error;
    own_ = socket.local_endpoint(error);
    other_ = socket.remote_endpoint(error);
    is_local_ = error || without_mapping(other_.address()).is_loopback() ||
                other_.address() == own_.address();
  }

  // A table that changes while it is read may skip a line, so it is read again.
  std::optional<uid_t> local_user() override {
    constexpr int kTries = 3;
    if (!is_local_) return std::nullopt;
    for (int i = 0; i < 2 * kTries && !user_; ++i) user_ = find_owner(i % 2 == 1);
    if (user_) return user_;
    throw InputError(
        "the server cannot tell which user of this machine is connecting: keep the connection open "
        "until the reply comes, or start the server with --api-key",
        "", "unknown_user");
  }

 private:
  // A socket that has been closed has no inode, and is listed as root's.
  std::optional<uid_t> find_owner(bool in_v6) const {
    const std::string ends = spelled(other_, in_v6) + " " + spelled(own_, in_v6) + " ";
    std::ifstream table(in_v6 ? "/proc/net/tcp6" : "/proc/net/tcp");
    for (std::string line; std::getline(table, line);) {
      const size_t at = line.find(ends);
      if (at == std::string::npos) continue;
      std::istringstream fields(line.substr(at + ends.size()));
      std::string skipped;  // the state, the queues, the timer and the retransmissions; the probes
      uid_t user = 0;
      uint64_t inode = 0;
      if (fields >> skipped >> skipped >> skipped >> skipped >> user >> skipped >> inode &&
          inode != 0)
        return user;
    }
    return std::nullopt;
  }

  ip::tcp::endpoint own_, other_;
  bool is_local_;
  std::optional<uid_t> user_;
};

}  // namespace

std::shared_ptr<Peer> peer_of(const ip::tcp::socket& socket) {
  return std::make_shared<TcpPeer>(socket);
}

}  // namespace sfi
