#pragma once

#include <future>
#include <map>

#include "text/grammar/grammar.h"
#include "worker/decoding/trigger.h"
#include "worker/plan.h"

namespace sfi {

// The grammars that rank 0 has sent to this rank. Each is read on another thread while steps go on.
class GrammarShelf {
 public:
  explicit GrammarShelf(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  void apply(const GrammarChange& change);
  // Whether the last one is still being read. Throws InputError if that failed.
  bool is_reading();
  const Grammar& at(GrammarId id) const { return grammars_.at(id); }

 private:
  const Vocabulary& vocabulary_;
  std::optional<GrammarVocabulary> indexed_;  // only the reading thread uses it
  std::map<GrammarId, Grammar> grammars_;
  GrammarId newest_ = 0;
  std::future<Grammar> reading_;
};

}  // namespace sfi
