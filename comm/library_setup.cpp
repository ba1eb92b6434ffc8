#include "comm/library_setup.h"

#include <sys/resource.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "common/log.h"
#include "common/machine.h"
#include "common/sizes.h"

namespace sfi {
namespace {

// The libraries take up to 17 MiB of it for each rank, and NCCL needs some too.
constexpr uintmax_t kAmpleSharedBytes = kGiB;

std::string ucx_option(const char* name) {
  std::array<char, 256> value{};
  ucs_global_opts_get_value(name, value.data(), value.size() - 1);
  return value.data();
}

ucs_log_func_rc_t log_for_ucx(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                              ucs_log_level_t level,
                              const ucs_log_component_config_t* /*component*/, const char* format,
                              va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;  // UCX ends the process
  std::array<char, 2048> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  log_line(level <= UCS_LOG_LEVEL_WARN ? LogLevel::warning : LogLevel::info,
           fmt::format("UCX on {}: {}", host_name(), text.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

// UCX has two kinds of shared memory. "posix" lives in /dev/shm, and "sysv" does not.
std::string without_posix_memory(const std::string& transports) {
  if (transports == "all") return "^posix";
  if (transports.starts_with('^')) return transports + ",posix";
  std::istringstream names(transports);
  std::string kept;
  for (std::string name; std::getline(names, name, ',');) {
    if (!kept.empty()) kept += ',';
    kept += name == "sm" || name == "shm" || name == "mm" ? "sysv" : name;
  }
  return kept;
}

}  // namespace

void reclaim_from_ucx() {
  if (ucx_option("DEBUG_SIGNO").ends_with("HUP")) ucs_debug_disable_signal(SIGHUP);
  if (!environment_variable("UCX_LOG_FILE")) ucs_log_push_handler(log_for_ucx);
}

void prepare_for_mpi() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_MEMLOCK, &limit);
  }
  std::error_code error;
  const uintmax_t free_bytes = std::filesystem::space("/dev/shm", error).available;
  if (!error && free_bytes >= kAmpleSharedBytes) return;
  const std::string transports = environment_variable("UCX_TLS").value_or("all");
  ::setenv("UCX_TLS", without_posix_memory(transports).c_str(), 1);
  ::setenv("OMPI_MCA_shmem", "sysv", 0);
}

}  // namespace sfi
