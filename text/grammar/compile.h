#pragma once

#include "text/grammar/grammar.h"
#include "text/output_format.h"

namespace sfi {

// Compiles the grammar of a whole output: any reasoning, and then its content or calls. The result
// is text for Grammar's constructor. Throws InputError. It has no limit on time or memory, so a
// server calls it in a process of its own.
std::string compile_grammar(const OutputFormat& format, const GrammarVocabulary& vocabulary);

}  // namespace sfi
