#include "common/child_process.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/error.h"
#include "common/files.h"

namespace sfi {
namespace {

// Files in memory stand in for pipes, so neither process ever waits for the other to read.
FileDescriptor memory_file() {
  const int descriptor = ::memfd_create("sfi", MFD_CLOEXEC);
  if (descriptor < 0) throw InputError(system_reason());
  return {descriptor, "a file in memory"};
}

std::string start_of(const FileDescriptor& file, int64_t max_bytes) {
  std::string bytes(std::min(file.size(), max_bytes), '\0');
  bytes.resize(std::max<ssize_t>(0, ::pread(file.get(), bytes.data(), bytes.size(), 0)));
  return bytes;
}

// posix_spawn does not copy the address space, which MPI and CUDA would not survive.
pid_t spawn(std::vector<std::string> words, std::span<const FileDescriptor> streams) {
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int number = 0; const FileDescriptor& stream : streams)
    ::posix_spawn_file_actions_adddup2(&actions, stream.get(), number++);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  const int error =
      ::posix_spawnp(&child, words.at(0).c_str(), &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw InputError(std::generic_category().message(error));
  return child;
}

// The child is reaped only after the last moment at which it may be signalled, so that its id
// cannot have passed to another process.
siginfo_t wait_for_child(pid_t child, const std::stop_token& stop) {
  siginfo_t ending{};
  {
    const std::stop_callback on_stop(stop, [child] { ::kill(child, SIGTERM); });
    while (::waitid(P_PID, child, &ending, WEXITED | WNOWAIT) < 0 && errno == EINTR) {
    }
  }
  ::waitpid(child, nullptr, 0);
  return ending;
}

void lower_limit(int resource, int64_t most) {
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

}  // namespace

ChildResult run_child(const std::vector<std::string>& words, const ChildOptions& options) try {
  const std::array streams{memory_file(), memory_file(), memory_file()};
  streams[0].write_all(options.input);
  ::lseek(streams[0].get(), 0, SEEK_SET);
  const siginfo_t ending = wait_for_child(spawn(words, streams), options.stop);
  const bool has_exited = ending.si_code == CLD_EXITED;
  return {start_of(streams[1], options.max_output_bytes), start_of(streams[2], kMiB),
          has_exited ? ending.si_status : 0, has_exited ? 0 : ending.si_status};
} catch (const InputError& error) {
  return {.errors = error.what(), .exit_code = kCouldNotStart};
}

void confine_this_process(const ChildLimits& limits) {
  ::setpgid(0, 0);
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
  // The group is named by this process's id, so the signal can reach no other.
  for (const int signal : {SIGTERM, SIGALRM})
    std::signal(signal, [](int) { ::kill(-::getpid(), SIGKILL); });
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  close_inherited();
  lower_limit(RLIMIT_CORE, 0);
  lower_limit(RLIMIT_CPU, limits.processor_seconds);
#ifndef __SANITIZE_THREAD__  // whose shadow memory is past any limit
  lower_limit(RLIMIT_DATA, limits.memory_bytes);
#endif
  lower_limit(RLIMIT_FSIZE, limits.output_bytes);
}

}  // namespace sfi
