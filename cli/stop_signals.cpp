#include "cli/stop_signals.h"

#include <semaphore.h>
#include <unistd.h>

#include <csignal>

#include "comm/launch.h"

namespace sfi {
namespace {

sem_t signal_arrived;
std::atomic<Stop> stop_signalled = Stop::none;
std::atomic<pid_t> mpirun_pid = -1;  // or its daemon's

// After its SIGTERM, mpirun waits only a second.
void on_stop_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (signal == SIGTERM && info->si_pid == mpirun_pid) stop_signalled = Stop::at_once;
  Stop none = Stop::none;
  stop_signalled.compare_exchange_strong(none, Stop::drain);
  ::sem_post(&signal_arrived);
}

}  // namespace

StopSignals::StopSignals(ControlChannel& control) {
  ::sem_init(&signal_arrived, 0, 0);
  if (is_under_mpirun()) mpirun_pid = ::getppid();
  thread_ = std::jthread([&control](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      ::sem_wait(&signal_arrived);
      control.ask_to_stop(stop_signalled);
    }
  });
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGHUP}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // under nohup
    action.sa_sigaction = on_stop_signal;
    action.sa_flags =
        static_cast<int>(SA_SIGINFO | SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(signal, &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  thread_.request_stop();
  ::sem_post(&signal_arrived);
}

}  // namespace sfi
