#pragma once

#include "coordinator/api/body_reader.h"
#include "coordinator/grammars/grammars.h"

namespace sfi {

// What reads and runs a request.
struct Serving {
  Engine& engine;
  const ServedModel& model;
  Grammars& grammars;
  const BodyReader& bodies;
};

}  // namespace sfi
