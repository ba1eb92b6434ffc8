#pragma once

#include "kvstore/page_store.h"
#include "worker/forward.h"
#include "worker/timeline.h"

namespace sfi {

// The objects that the stages of a slow step share. They must outlive the stages.
struct StepParts {
  Device& device;
  Communicator& communicator;
  Group& group;
  Forward& forward;
  PageStore& store;
  Timeline& timeline;
};

}  // namespace sfi
