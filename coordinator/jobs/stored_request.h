// A request as the job store holds it. docs/formats.md gives the format.
#pragma once

#include "coordinator/api/request.h"

namespace sfi {

struct StoredRequest {
  std::string settings;       // JSON, with every default and the seed written out
  std::vector<Token> tokens;  // the prompts, end to end

  static StoredRequest of(const Request& request);
  // Throws InputError if this server's limits refuse it.
  Request restore(const ServedModel& model) const;
};

// Names a model by its vocabulary, its shape and a sample of its weights, wherever it lies.
std::string model_fingerprint(const Checkpoint& checkpoint);

}  // namespace sfi
