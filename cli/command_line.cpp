#include "cli/command_line.h"

#include <fmt/ranges.h>

#include <cstdio>

#include "cli/flags/flags.h"
#include "cli/version.h"

namespace sfi {
namespace {

std::function<void(Job&)> print_once(std::string text) {
  return [text = std::move(text)](Job& job) {
    if (job.rank() == 0) std::fputs(text.c_str(), stdout);
  };
}

template <typename Settings>
Seconds peer_timeout_of(const Settings& settings) {
  if constexpr (requires { settings.node; }) {
    return Seconds(settings.node.peer_timeout);
  } else if constexpr (requires { settings.peer_timeout; }) {
    return Seconds(settings.peer_timeout);
  } else {
    return Seconds(NodeSettings().peer_timeout);
  }
}

// CLI11's own text differs by version: some reverse the arguments, and some add the program's name.
std::string describe_extras(const CLI::App& app) {
  const std::vector<std::string> extras = app.remaining(true);
  return fmt::format("The following {} not expected: {}",
                     extras.size() > 1 ? "arguments were" : "argument was", fmt::join(extras, " "));
}

std::string point_to_help(const CLI::App& app) {
  const std::vector<CLI::App*> named = app.get_subcommands();
  return fmt::format(". See `sfi {}--help`", named.empty() ? "" : named[0]->get_name() + " ");
}

}  // namespace

Command parse_command_line(int argc, const char* const* argv) {
  CLI::App app("Long-context inference by slow and fast steps, alone or under mpirun", "sfi");
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", describe_build);
  app.require_subcommand(0, 1);
  Command chosen{.peer_timeout = peer_timeout_of(NodeSettings())};
  const auto add = [&]<typename Settings>(const char* name, const char* help,
                                          void (*add_flags)(CLI::App&, Settings&), auto command) {
    const auto settings = std::make_shared<Settings>();
    CLI::App* subcommand = app.add_subcommand(name, help);
    add_flags(*subcommand, *settings);
    subcommand->callback([&chosen, name, settings, command] {
      chosen = {name, [=](Job& job) { command(job, *settings); }, peer_timeout_of(*settings)};
    });
  };
  const auto as_client = [](auto command) {
    return [command](Job& job, const auto& settings) {
      if (job.rank() == 0) command(settings);
    };
  };
  add("serve", "Serve OpenAI's API, and jobs", add_serve_flags, serve_command);
  add("run", "Answer one question, without a server", add_run_flags, run_command);
  add("submit", "Hand a server files and a question, as a job", add_submit_flags,
      as_client(submit_command));
  add("jobs", "List, follow and cancel a server's jobs", add_jobs_flags, as_client(jobs_command));
  add("batch", "Answer a file of requests, without a server", add_batch_flags, batch_command);
  add("cache", "Show or erase the pages that run and batch have stored", add_cache_flags,
      as_client(cache_command));
  add("bench", "Time prefill and decoding", add_bench_flags, bench_command);
  add("eval", "Measure what sfi mode costs in quality", add_eval_flags, eval_command);
  add("plan", "Say whether a context fits on some hardware, and how fast it could run",
      add_plan_flags, as_client(plan_command));
  add("check", "Test the devices and links against the CPU", add_device_flags, check_command);

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    chosen.run = print_once(app.help());
  } catch (const CLI::CallForVersion& version) {
    chosen.run = print_once(version.what());
  } catch (const CLI::ExtrasError&) {
    chosen.error = describe_extras(app) + point_to_help(app);
  } catch (const CLI::ParseError& error) {
    chosen.error = error.what() + point_to_help(app);
  } catch (const InputError& error) {
    chosen.error = error.what();
  }
  if (!chosen.run && !chosen.error)
    chosen.error = "name a command, such as serve or run. See `sfi --help`";
  return chosen;
}

}  // namespace sfi
