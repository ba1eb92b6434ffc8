#include "coordinator/grammars/grammars.h"

#include <nlohmann/json.hpp>

#include "coordinator/grammars/compiler_process.h"

namespace sfi {
namespace {

Digest grammar_key(const Request& request) {
  const Tenant& tenant = request.party.tenant;
  return sha256(std::string(tenant.begin(), tenant.end()) +
                dump_json({request.cache_salt, request.reply.output.to_json()}));
}

}  // namespace

bool Grammars::try_attach(Request& request) {
  if (request.grammar || !request.reply.output.has_grammar()) return true;
  const Digest key = grammar_key(request);
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(recent_, key, &Entry::key);
  if (found == recent_.end()) return false;
  recent_.splice(recent_.begin(), recent_, found);
  if (found->error) std::rethrow_exception(found->error);
  request.grammar = found->grammar;
  return true;
}

void Grammars::attach(Request& request) {
  if (try_attach(request)) return;
  const std::lock_guard one_at_a_time(compiling_);
  while (!try_attach(request)) remember(compile(request));
}

Grammars::Entry Grammars::compile(const Request& request) {
  if (const std::optional<std::string> reason = engine_.stop_reason()) throw PeerError(*reason);
  const OutputFormat& format = request.reply.output;
  const GrammarOrder order{dump_json(format.to_json()), format.grammar_field(),
                           GrammarTokens::of(model_.tokenizer(), model_.checkpoint.end_tokens()),
                           model_.limits.max_grammar_seconds};
  if (order.tokens.end_tokens.empty()) {
    throw InputError(fmt::format("'{}' needs an end token, and this model has none: set "
                                 "eos_token_id in its generation_config.json",
                                 order.field),
                     order.field);
  }
  GrammarChange change{.added = ++last_id_};
  try {
    change.compiled = compile_in_child(order);
  } catch (const InputError&) {
    return {.key = grammar_key(request), .error = std::current_exception()};
  }
  if (!vocabulary_) vocabulary_.emplace(order.tokens);
  const auto shared = std::make_shared<const SharedGrammar>(
      SharedGrammar{change.added, Grammar(change.compiled, *vocabulary_)});
  const int64_t bytes = std::ssize(change.compiled);
  for (const auto& [id, grammar] : on_ranks_) {
    if (grammar.expired()) change.dropped.push_back(id);
  }
  for (const GrammarId id : change.dropped) on_ranks_.erase(id);
  on_ranks_[shared->id] = shared;
  engine_.change_grammars(std::move(change));
  return {grammar_key(request), shared, nullptr, bytes};
}

void Grammars::remember(Entry entry) {
  constexpr int64_t kMostBytes = 256 * kMiB, kMostEntries = 256;
  const std::lock_guard lock(mutex_);
  recent_.push_front(std::move(entry));
  int64_t bytes = 0, count = 0;
  recent_.remove_if([&](const Entry& each) {
    return (bytes += each.bytes) > kMostBytes || ++count > kMostEntries;
  });
}

}  // namespace sfi
