// A request as the job store holds it. docs/formats.md gives the format.
#pragma once

#include "coordinator/api/request.h"

namespace sfi {

struct StoredRequest {
  std::string settings;       // JSON, with every default and the seed written out
  std::vector<Token> tokens;  // the prompts, end to end

  static StoredRequest of(const Request& request);
  // Rebuilds the request. Throws InputError if it is damaged or exceeds this server's limits.
  Request restore(const ServedModel& model) const;
  // The prefix cache's names for the prompts' full pages. Throws InputError if the data is damaged.
  std::vector<Digest> page_names(const Tenant& tenant) const;
};

// Identifies a model by its contents, independently of its path.
struct ModelFingerprint {
  std::string whole;    // from its vocabulary, its shape and every tensor
  std::string sampled;  // as job store format 1 named it, from a sample of its weights
};

ModelFingerprint model_fingerprint(const Checkpoint& checkpoint);

}  // namespace sfi
