#pragma once

#include <sys/types.h>

#include <optional>

namespace sfi {

// The other end of a connection. One thread at a time may use it.
class Peer {
 public:
  virtual ~Peer() = default;

  // The Unix user who connected, or nothing if the client is on another machine. Throws InputError
  // if the system does not say, as when the client has gone.
  virtual std::optional<uid_t> local_user() = 0;
};

}  // namespace sfi
