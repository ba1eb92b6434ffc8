// What the routes that start a request share.
#pragma once

#include "coordinator/api/api.h"
#include "coordinator/grammars/grammars.h"

namespace sfi {

// Gives the request its tenant and its grammar, and passes it on. If the grammar is new, that
// happens later on another thread, so `next` must not refer to the call.
inline void prepare_request(const Call& call, Grammars& grammars, Request request,
                            const std::function<void(Request)>& next) {
  request.party.tenant = call.tenant();
  if (grammars.try_attach(request)) {
    next(std::move(request));
    return;
  }
  call.defer([&grammars, waiting = std::move(request), next]() mutable {
    grammars.attach(waiting);
    next(std::move(waiting));
  });
}

}  // namespace sfi
