#include "text/grammar/grammar.h"

#include <xgrammar/xgrammar.h>

#include <ctime>

#include "common/error.h"
#include "common/numbers.h"
#include "text/output_format.h"

namespace {

thread_local std::string first_warning;  // NOLINT(*-avoid-non-const-global-variables)

}  // namespace

// xgrammar calls these in place of writing users' grammars to the log.
namespace xgrammar {

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (first_warning.empty()) first_warning = message;
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace xgrammar

namespace sfi {
namespace {

double thread_seconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

}  // namespace

std::string take_grammar_warning() { return std::exchange(first_warning, {}); }

GrammarTokens GrammarTokens::of(const Tokenizer& tokenizer, std::vector<Token> end_tokens) {
  GrammarTokens tokens{.end_tokens = std::move(end_tokens)};
  std::erase_if(tokens.end_tokens, [&](Token token) { return token >= tokenizer.size(); });
  tokens.bytes.reserve(tokenizer.size());
  for (Token token = 0; token < tokenizer.size(); ++token)
    tokens.bytes.emplace_back(output_bytes(tokenizer, token));
  return tokens;
}

GrammarVocabulary::GrammarVocabulary(const GrammarTokens& tokens)
    : info_(std::make_shared<xgrammar::TokenizerInfo>(tokens.bytes, xgrammar::VocabType::RAW,
                                                      std::nullopt, tokens.end_tokens)) {}

Grammar::Grammar(const std::string& compiled, const GrammarVocabulary& vocabulary) {
  const auto read = xgrammar::CompiledGrammar::DeserializeJSON(compiled, vocabulary.info());
  expect(read.index() == 0, "a grammar that was compiled for this vocabulary");
  compiled_ = std::make_shared<xgrammar::CompiledGrammar>(std::get<0>(read));
}

GrammarMatcher::GrammarMatcher(const Grammar& grammar)
    : matcher_(std::make_unique<xgrammar::GrammarMatcher>(*grammar.compiled_)),
      num_mask_words_(ceil_div(grammar.compiled_->GetTokenizerInfo().GetVocabSize(), 32)) {}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::is_over() const { return is_too_slow_ || matcher_->IsTerminated(); }

// The thread's own time is used, so that load cannot end an output.
auto GrammarMatcher::timed(const auto& work) {
  constexpr double kMostSeconds = 0.25;
  const double start = thread_seconds();
  auto result = work();
  is_too_slow_ |= thread_seconds() - start > kMostSeconds;
  return result;
}

bool GrammarMatcher::accept(Token token) {
  forget_drafts();
  const bool is_allowed = accept_draft(token);
  num_drafts_ = 0;
  return is_allowed;
}

bool GrammarMatcher::accept_draft(Token token) {
  if (is_over() || !timed([&] { return matcher_->AcceptToken(token); })) return false;
  ++num_drafts_;
  return true;
}

void GrammarMatcher::forget_drafts() {
  if (num_drafts_ > 0) matcher_->Rollback(std::exchange(num_drafts_, 0));
}

bool GrammarMatcher::append_mask(std::vector<uint32_t>& words) {
  if (is_over()) return false;
  const size_t first = words.size();
  words.resize(first + num_mask_words_);
  DLTensor mask{.data = &words[first],
                .device = {kDLCPU, 0},
                .ndim = 1,
                .dtype = xgrammar::GetBitmaskDLType(),
                .shape = &num_mask_words_};
  if (timed([&] { return matcher_->FillNextTokenBitmask(&mask); })) return true;
  words.resize(first);
  return false;
}

std::string GrammarMatcher::forced_text() {
  return is_over() ? "" : timed([&] { return matcher_->FindJumpForwardString(); });
}

}  // namespace sfi
