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
  // Of its prompts' full pages. Throws InputError if it is damaged.
  std::vector<Digest> page_names(const Tenant& tenant) const;
};

// Names a model wherever it lies.
struct ModelFingerprint {
  std::string whole;    // from its vocabulary, its shape and every tensor
  std::string sampled;  // as job store format 1 named it, from a sample of its weights
};

ModelFingerprint model_fingerprint(const Checkpoint& checkpoint);

}  // namespace sfi
