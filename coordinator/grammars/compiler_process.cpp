#include "coordinator/grammars/compiler_process.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "comm/wire.h"
#include "common/error.h"
#include "common/files.h"
#include "common/sizes.h"
#include "text/grammar/compile.h"

namespace sfi {
namespace {

constexpr int64_t kMostCompilerBytes = 2 * kGiB, kMostCompiledBytes = 64 * kMiB;

struct CompilerReply {
  std::string compiled, error, field;
};

void set_limit(int resource, int64_t most) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  limit.rlim_cur = std::min(limit.rlim_max, static_cast<rlim_t>(most));
  ::setrlimit(resource, &limit);
}

// The server's sockets and locks must close when it closes them.
void close_inherited() {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    descriptors.push_back(std::stoi(entry.path().filename()));
  for (const int descriptor : descriptors) {
    if (descriptor > STDERR_FILENO) ::close(descriptor);
  }
}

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

[[noreturn]] void fail_to_compile(const std::string& reason) {
  throw PeerError(fmt::format("the grammar compiler could not run ({}): try again", reason));
}

// posix_spawn does not copy the address space, which MPI and CUDA would not survive.
pid_t spawn_compiler(int channel) {
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, channel, STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, channel, STDOUT_FILENO);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::string name = "sfi", argument(kGrammarCompilerArgument);
  const std::array<char*, 3> arguments{name.data(), argument.data(), nullptr};
  pid_t child = 0;
  errno = ::posix_spawn(&child, "/proc/self/exe", &actions, nullptr, arguments.data(), environ);
  const std::string reason = errno == 0 ? "" : system_reason();
  ::posix_spawn_file_actions_destroy(&actions);
  if (!reason.empty()) fail_to_compile(reason);
  return child;
}

// Returns the child's output, or nothing if it broke off.
std::string converse(const FileDescriptor& channel, const std::string& input) try {
  channel.write_all(input);
  ::shutdown(channel.get(), SHUT_WR);
  return read_descriptor(channel.get(), "the compiler", 2 * kMostCompiledBytes);
} catch (const std::exception&) {
  ::shutdown(channel.get(), SHUT_RDWR);
  return "";
}

}  // namespace

int run_grammar_compiler() {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  close_inherited();
  step_back_later();
  const auto order = wire::decode<GrammarOrder>(read_descriptor(STDIN_FILENO, "the order", kGiB));
  set_limit(RLIMIT_CORE, 0);
  set_limit(RLIMIT_CPU, order.max_seconds);
  set_limit(RLIMIT_DATA, kMostCompilerBytes);
  FileDescriptor(STDOUT_FILENO, "the reply").write_all(wire::encode(carry_out(order)));
  return 0;
}

std::string compile_in_process(const GrammarOrder& order) {
  const std::string input = wire::encode(order);
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_to_compile(system_reason());
  const FileDescriptor channel(ends[0], "the compiler");
  const pid_t child = spawn_compiler(FileDescriptor(ends[1], "the compiler").get());
  const std::string output = converse(channel, input);
  int status = 0;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }

  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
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
  if (status != 0 || output.empty()) fail_to_compile(fmt::format("status {}", status));
  auto reply = wire::decode<CompilerReply>(output);
  if (!reply.error.empty()) throw InputError(reply.error, reply.field);
  return std::move(reply.compiled);
}

}  // namespace sfi
