#include "text/grammar/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <ctime>
#include <limits>

#include "common/error.h"
#include "common/numbers.h"
#include "text/output_format.h"

namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// NOLINTBEGIN(*-avoid-non-const-global-variables)
thread_local std::string first_warning;
thread_local double deadline = kNever;  // in thread_seconds
thread_local uint32_t num_checks = 0;
// NOLINTEND(*-avoid-non-const-global-variables)

// The thread's own time, so that load cannot end an output.
double thread_seconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

}  // namespace

// xgrammar calls the first two in place of writing users' grammars to the log, and the third for
// each state that its parser visits.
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

void CheckDeadline() {
  if (++num_checks % 4096 == 0 && thread_seconds() > deadline) throw std::runtime_error("too slow");
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace xgrammar

namespace sfi {
namespace {

// xgrammar counts the bytes of a character, but also takes the overlong and other forms that UTF-8
// forbids. A client would get those as several U+FFFD, which can break a length or a pattern.
bool is_forbidden_pair(char first, char second) {
  const auto lead = static_cast<unsigned char>(first), next = static_cast<unsigned char>(second);
  return (lead == 0xe0 && next < 0xa0) || (lead == 0xed && next > 0x9f) ||
         (lead == 0xf0 && next < 0x90) || (lead == 0xf4 && next > 0x8f);
}

bool has_forbidden_form(std::string_view bytes) {
  const auto is_unused = [](unsigned char c) { return c == 0xc0 || c == 0xc1 || c > 0xf4; };
  return std::ranges::any_of(bytes, is_unused) ||
         std::ranges::adjacent_find(bytes, is_forbidden_pair) != bytes.end();
}

}  // namespace

std::string take_grammar_warning() { return std::exchange(first_warning, {}); }

GrammarTokens GrammarTokens::of(const Tokenizer& tokenizer, std::vector<Token> end_tokens) {
  GrammarTokens tokens{.end_tokens = std::move(end_tokens)};
  std::erase_if(tokens.end_tokens, [&](Token token) { return token >= tokenizer.size(); });
  tokens.bytes.reserve(tokenizer.size());
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = output_bytes(tokenizer, token);
    tokens.bytes.emplace_back(has_forbidden_form(bytes) ? "" : bytes);
  }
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
      num_mask_words_(ceil_div(grammar.compiled_->GetTokenizerInfo().GetVocabSize(), 32)),
      token_bytes_(&grammar.compiled_->GetTokenizerInfo().GetDecodedVocab()) {}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::is_over() const { return seconds_left_ < 0 || matcher_->IsTerminated(); }

auto GrammarMatcher::timed(const auto& work) {
  constexpr double kEarnedPerCall = 0.1, kMostSaved = 1;
  deadline = thread_seconds() + std::min(seconds_left_ + kEarnedPerCall, kMostSaved);
  decltype(work()) result{};
  try {
    result = work();
    seconds_left_ = deadline - thread_seconds();
  } catch (const std::exception&) {
    seconds_left_ = -1;
  }
  deadline = kNever;
  return result;
}

bool GrammarMatcher::accept(Token token) {
  forget_drafts();
  const bool is_allowed = accept_draft(token);
  last_bytes_ = {last_bytes_.back()};
  return is_allowed;
}

bool GrammarMatcher::accept_draft(Token token) {
  if (is_over() || !timed([&] { return matcher_->AcceptToken(token); })) return false;
  const std::string& bytes = token_bytes_->at(token);
  last_bytes_.push_back(bytes.empty() ? '\0' : bytes.back());
  return true;
}

void GrammarMatcher::forget_drafts() {
  if (seconds_left_ >= 0) matcher_->Rollback(static_cast<int>(last_bytes_.size()) - 1);
  last_bytes_.resize(1);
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
  if (!timed([&] { return matcher_->FillNextTokenBitmask(&mask); })) {
    words.resize(first);
    return false;
  }
  const char last = last_bytes_.back();
  if (!is_forbidden_pair(last, '\x80') && !is_forbidden_pair(last, '\xbf')) return true;
  for (size_t token = 0; token < token_bytes_->size(); ++token) {
    if (is_forbidden_pair(last, (*token_bytes_)[token][0]))
      words[first + token / 32] &= ~(1U << token % 32);
  }
  return true;
}

std::string GrammarMatcher::forced_text() {
  return is_over() ? "" : timed([&] { return matcher_->FindJumpForwardString(); });
}

}  // namespace sfi
