#include "worker/decoding/grammar_shelf.h"

#include "common/error.h"

namespace sfi {

void GrammarShelf::apply(const GrammarChange& change) {
  for (const GrammarId id : change.dropped) grammars_.erase(id);
  if (change.added == 0) return;
  reading_ = {};  // waits for one that rank 0 gave up on
  newest_ = change.added;
  reading_ = std::async(std::launch::async, [this, compiled = change.compiled] {
    if (!indexed_)
      indexed_.emplace(GrammarTokens::of(*vocabulary_.tokenizer, vocabulary_.end_tokens));
    return Grammar(compiled, *indexed_);
  });
}

bool GrammarShelf::is_reading() try {
  if (!reading_.valid()) return false;
  if (reading_.wait_for(Seconds(0)) != std::future_status::ready) return true;
  grammars_.emplace(newest_, reading_.get());
  return false;
} catch (const std::bad_alloc&) {
  refuse("there is no memory for the grammar: simplify it, or try again later");
}

}  // namespace sfi
