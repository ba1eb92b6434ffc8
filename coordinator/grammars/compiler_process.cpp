#include "coordinator/grammars/compiler_process.h"

#include <sched.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "comm/wire.h"
#include "common/child_process.h"
#include "common/error.h"
#include "common/files.h"
#include "common/sizes.h"
#include "common/utf8.h"
#include "text/grammar/compile.h"

namespace sfi {
namespace {

constexpr int64_t kMostCompilerBytes = 2 * kGiB, kMostCompiledBytes = 64 * kMiB;

struct CompilerReply {
  std::string compiled, error, field;
};

// Usual schemas take well under a second. After that, it runs only while a core is idle. Niceness
// is not enough, since the kernels' threads yield their cores as they wait for each other.
void step_back_later() {
  std::signal(SIGPROF, [](int) {
    const sched_param lowest{};
    ::sched_setscheduler(0, SCHED_IDLE, &lowest);  // NOLINT(bugprone-signal-handler): a system call
  });
  const itimerval once{.it_value = {.tv_sec = 1}};
  ::setitimer(ITIMER_PROF, &once, nullptr);
}

CompilerReply carry_out(const GrammarOrder& order) {
  const auto too_large = [&](const char* what, int64_t limit) {
    return CompilerReply{
        .error = fmt::format("'{}' needs more than the limit of {} {}: simplify it", order.field,
                             format_bytes(limit), what),
        .field = order.field};
  };
  try {
    const Json format = Json::parse(order.format);
    std::string compiled =
        compile_grammar(OutputFormat::from_json({format, ""}), GrammarVocabulary(order.tokens));
    if (std::ssize(compiled) > kMostCompiledBytes)
      return too_large("once compiled", kMostCompiledBytes);
    return {std::move(compiled)};
  } catch (const InputError& error) {
    return {"", error.what(), error.field()};
  } catch (const std::bad_alloc&) {
    return too_large("to compile", kMostCompilerBytes);
  }
}

}  // namespace

int run_grammar_compiler() {
  const auto order = wire::decode<GrammarOrder>(read_descriptor(STDIN_FILENO, "the order", kGiB));
  confine_this_process({order.max_seconds, kMostCompilerBytes, 2 * kMostCompiledBytes});
  step_back_later();
  FileDescriptor(STDOUT_FILENO, "the reply").write_all(wire::encode(carry_out(order)));
  return 0;
}

std::string compile_in_child(const GrammarOrder& order) {
  const ChildResult child = run_child({kThisProgram, std::string(kGrammarCompilerArgument)},
                                      {wire::encode(order), 2 * kMostCompiledBytes});
  const int signal = child.signal;
  if (signal == SIGXCPU) {
    throw InputError(fmt::format("'{}' takes more than the limit of {} s to compile "
                                 "(--max-grammar-seconds): simplify it, or raise the limit",
                                 order.field, order.max_seconds),
                     order.field);
  }
  if (signal == SIGSEGV || signal == SIGABRT) {
    throw InputError(
        fmt::format("'{}' is too deep or too large to compile: simplify it", order.field),
        order.field);
  }
  if (!child.succeeded()) {
    throw PeerError(
        fmt::format("the grammar compiler could not run ({}): try again",
                    signal == 0 ? excerpt(child.errors) : fmt::format("signal {}", signal)));
  }
  auto reply = wire::decode<CompilerReply>(child.output);
  if (!reply.error.empty()) throw InputError(reply.error, reply.field);
  return std::move(reply.compiled);
}

}  // namespace sfi
