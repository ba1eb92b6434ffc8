#pragma once

#include <list>

#include "coordinator/api/request.h"
#include "coordinator/engine/engine.h"

namespace sfi {

// Compiles requests' grammars, puts them on every rank, and keeps the recent ones for each tenant.
// Any thread may call it except the engine's.
class Grammars {
 public:
  // Both must outlive it.
  Grammars(Engine& engine, const ServedModel& model) : engine_(engine), model_(model) {}

  // Both give the request its grammar, if it needs one, or throw InputError. The first returns
  // false if the grammar is new. The second then compiles it, which may take seconds.
  bool try_attach(Request& request);
  void attach(Request& request);

 private:
  struct Entry {
    Digest key;
    std::shared_ptr<const SharedGrammar> grammar;
    std::exception_ptr error;  // a refusal is remembered too
    int64_t bytes = 0;
  };

  Entry compile(const Request& request);
  void remember(Entry entry);

  Engine& engine_;
  const ServedModel& model_;

  std::mutex compiling_;  // guards the next three, and is locked before `mutex_`
  std::optional<GrammarVocabulary> vocabulary_;
  std::map<GrammarId, std::weak_ptr<const SharedGrammar>> on_ranks_;
  GrammarId last_id_ = 0;

  std::mutex mutex_;
  std::list<Entry> recent_;  // the last used comes first
};

}  // namespace sfi
