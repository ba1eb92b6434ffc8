// Compiles a grammar in a child process. A compilation cannot be interrupted, and a small schema
// can take any amount of time, memory or stack, so only a process can be held to limits.
#pragma once

#include "text/grammar/grammar.h"

namespace sfi {

// With this as its only argument, the program must call run_grammar_compiler and exit.
inline constexpr std::string_view kGrammarCompilerArgument = "--compile-grammar";
// Returns the exit code.
int run_grammar_compiler();

struct GrammarOrder {
  std::string format;  // an OutputFormat's JSON
  std::string field;   // that errors about the limits name
  GrammarTokens tokens;
  int64_t max_seconds = 0;  // of processor time
};

// Returns what compile_grammar does. Throws InputError if the grammar is at fault, and PeerError if
// the process could not run.
std::string compile_in_child(const GrammarOrder& order);

}  // namespace sfi
