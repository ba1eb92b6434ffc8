// Compiled grammars, and the state of one output under a grammar. xgrammar does the work.
#pragma once

#include <memory>

#include "text/tokenizer.h"

namespace xgrammar {
class CompiledGrammar;
class GrammarMatcher;
class TokenizerInfo;
}  // namespace xgrammar

namespace sfi {

struct GrammarTokens {
  std::vector<std::string> bytes;  // of each token; empty if no grammar allows it
  std::vector<Token> end_tokens;

  static GrammarTokens of(const Tokenizer& tokenizer, std::vector<Token> end_tokens);
};

// The tokens, indexed for matching. That takes a moment, so make it once. Copies share the index.
class GrammarVocabulary {
 public:
  explicit GrammarVocabulary(const GrammarTokens& tokens);
  const xgrammar::TokenizerInfo& info() const { return *info_; }

 private:
  std::shared_ptr<const xgrammar::TokenizerInfo> info_;
};

// Immutable, and cheap to copy.
class Grammar {
 public:
  // `compiled` is what compile_grammar made for the same vocabulary.
  Grammar(const std::string& compiled, const GrammarVocabulary& vocabulary);

 private:
  friend class GrammarMatcher;
  std::shared_ptr<const xgrammar::CompiledGrammar> compiled_;
};

// Follows one output through a grammar. Other sequences wait for it, so once a very ambiguous
// grammar has used up its allowance of time, it accepts no more.
class GrammarMatcher {
 public:
  explicit GrammarMatcher(const Grammar& grammar);
  GrammarMatcher(GrammarMatcher&&) noexcept;
  GrammarMatcher& operator=(GrammarMatcher&&) noexcept;
  ~GrammarMatcher();

  // Each returns whether the grammar allows the token next, and changes nothing if it does not.
  // `accept` first forgets any drafts.
  bool accept(Token token);
  bool accept_draft(Token token);
  void forget_drafts();

  // Appends a bit for each token, set if it may come next. Returns false, and appends nothing, if
  // the output has ended or any token may come.
  bool append_mask(std::vector<uint32_t>& words);
  // The text that must come next, which may be none.
  std::string forced_text();

 private:
  bool is_over() const;
  auto timed(const auto& work);

  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
  int64_t num_mask_words_;
  const std::vector<std::string>* token_bytes_;
  std::vector<char> last_bytes_{0};  // of the last accepted token, and of each draft after it
  double seconds_left_ = 1;          // negative once its allowance has run out
};

// The first warning that xgrammar gave on this thread since the last call, or nothing.
std::string take_grammar_warning();

}  // namespace sfi
