// What the approximate mode costs in quality, beside dense attention and some simpler ways to spend
// the same budget.
#pragma once

#include <string>
#include <vector>

#include "coordinator/api/served_model.h"
#include "measure/storage.h"

namespace sfi {

struct EvalSettings {
  int64_t context = 8192;
  int64_t num_documents = 4;  // for each of the three parts; each is prefilled once
  int64_t num_tokens = 4000;  // at least, over all documents; 0 leaves out fidelity
  std::optional<int64_t> num_answer_tokens;
  int64_t num_questions = 4;  // of each task in each document; 0 leaves out the tasks
  uint64_t seed = 0;
  bool has_controls = true;
  std::vector<std::string> other_options;  // JSON, each to try beside the model's own

  // By default, a context that leaves little room beside the requests has no such part.
  int64_t answer_tokens() const {
    return num_answer_tokens.value_or(context >= 4096 ? num_tokens : 0);
  }
};

struct Variant {
  std::string name;
  SfiOptions options;
};

// The variants to compare. The first is the reference: `dense`, with the checkpoint's weights and
// bf16 KV. If `storage` uses int8, or `options` a sparse prefill, the rest use that too, and begin
// with another `dense`. Then come `sfi`, the user's variants and the controls. Throws InputError.
std::vector<Variant> list_variants(const SfiOptions& options, const Storage& storage,
                                   const EvalSettings& settings);

// Sets the request's options. A sparse prefill gets pages of its own, or it would use `dense`'s.
void give_options(SequenceRequest& request, const SfiOptions& options);

using WithEngine = std::function<void(const std::function<void(Engine&)>&)>;

struct EvalParts {
  WithEngine with_reference;  // for the first variant
  WithEngine with_tested;
  const ServedModel& model;
  const EvalSettings& settings;
  const std::vector<Variant>& variants;
  std::span<const Token> text;

  // The stretch of the text that a document is made from. Each starts in the first half of
  // its even share of the possible places.
  std::span<const Token> stretch(int64_t document, int64_t length) const;
};

// Refuses a context or a text that is too short, before any work.
void check_eval(const EvalParts& parts);

}  // namespace sfi
