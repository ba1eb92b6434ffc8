#include <csignal>
#include <cstdio>
#include <exception>

#include "cli/command_line.h"
#include "cli/resources.h"
#include "cli/version.h"
#include "comm/launch.h"
#include "common/error.h"
#include "common/utf8.h"
#include "coordinator/grammars/compiler_process.h"
#include "documents/converter.h"

namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

void report(const std::string& message) {
  std::fputs(("sfi: error: " + sfi::printable(message) + "\n").c_str(), stderr);
}

void agree_on(const sfi::Command& command, const sfi::Assembly& ranks) {
  ranks.require_same("its build",
                     fmt::format("{} from {}", sfi::kBuild.version, sfi::kBuild.source),
                     "Install the same sfi on every host; `sfi --version` tells them apart");
  ranks.agree([&] {
    if (command.error) throw sfi::InputError(*command.error);
  });
  ranks.require_same("its command", command.name, "Start every rank with the same command");
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // both become errors of the write
  sfi::save_address_space();      // before any thread starts
  std::unique_ptr<sfi::Job> job;
  try {
    if (argc == 2 && argv[1] == sfi::kGrammarCompilerArgument) return sfi::run_grammar_compiler();
    if (argc == 3 && argv[1] == sfi::kConverterArgument) return sfi::run_converter(argv[2]);
    const sfi::Command command = sfi::parse_command_line(argc, argv);
    sfi::Launch launch = sfi::join_job(command.peer_timeout);
    job = std::move(launch.job);
    agree_on(command, launch.assembly);
    command.run(*job);
    return 0;
  } catch (const sfi::InputError& error) {
    // Every rank has the same error, or has been told to return, so all can finish together.
    if (sfi::is_first_task()) report(error.what());
    return kBadInput;
  } catch (const std::exception& error) {
    report(job && job->size() > 1 ? fmt::format("[rank {}] {}", job->rank(), error.what())
                                  : error.what());
    if (job) job->abort(kFailed);
    return kFailed;
  }
}
