// The flags of `sfi bench`, `sfi eval` and `sfi plan`.
#include <fmt/ranges.h>

#include "cli/flags/flags.h"
#include "measure/eval/tasks.h"
#include "measure/plan/sizing.h"

namespace sfi {
namespace {

void add_hardware_flags(CLI::App& app, HardwareChoice& hardware) {
  app.option_defaults()->group("Hardware (default: the preset's)");
  app.add_option("--hardware", hardware.preset,
                 fmt::format("A preset: {}", fmt::join(hardware_presets(), ", ")));
  add_number(app, "--ranks-per-host", hardware.ranks_per_host, "GPUs, or CPU ranks, in a host", 1,
             Sizing::kMostRanks);
  add_size(app, "--gpu-memory", hardware.gpu_memory, "Memory of each GPU");
  add_size(app, "--host-memory", hardware.host_memory, "Free memory of each host");
  add_size(app, "--disk-space", hardware.disk_space, "Free space on each host's disks");
  for (const HardwareRate& rate : hardware_rates())
    add_field(app, rate.name, hardware.rates, rate.help, rate.min, 1e9);
}

// Call this after adding the other bench flags: --file excludes some and changes others' defaults.
void add_text_bench_flags(CLI::App& app, BenchCommandSettings& command) {
  constexpr int32_t kAnswerTokens = 128;
  const auto read_file = [&app, &command](const std::string& path) {
    command.file = path;
    if (app.count("--mode") == 0) command.bench.modes = {Mode::dense, Mode::exact, Mode::sfi};
    if (app.count("--tokens") == 0) command.bench.decode_tokens = kAnswerTokens;
  };
  CLI::Option* file = app.add_option_function<std::string>(
      "-f,--file", read_file,
      "Time real requests about this text, by default in all modes and for 128 tokens");
  for (const char* flag :
       {"--prefill", "--tier", "--phases", "--gap", "--acceptance", "--real-prefill", "--mix",
        "--mix-context", "--mix-interval", "--random-weights", "--kernels"}) {
    file->excludes(flag);
  }
  add_encoding_flag(app, command.encoding);
  add_type(app, "--task", command.text.tasks, kTextTasks, "Requests to make about the text");
  app.get_option("--task")->default_str("all")->needs(file);
  app.add_flag("--separate-documents", command.text.separate_documents,
               "Give each member of a batch its own copy of the text's KV")
      ->needs(file);
}

}  // namespace

void add_bench_flags(CLI::App& app, BenchCommandSettings& command) {
  constexpr double kMaxContext = 1 << 28;
  BenchSettings& bench = command.bench;
  add_number(app, "--prefill", bench.prefill_tokens, "Prompt lengths to prefill; 0 for none", 0,
             kMaxContext)
      ->delimiter(',');
  add_number(app, "--context", bench.contexts, "Contexts to decode at; 0 for none", 0, kMaxContext)
      ->delimiter(',');
  add_number(app, "--batch", bench.batches, "Sequences decoding at once; 0 for as many as fit", 0,
             static_cast<double>(command.node.engine.scheduler.max_running))
      ->delimiter(',');
  const auto read_modes = [&bench](const std::vector<std::string>& names) {
    bench.modes.clear();
    for (const std::string& name : names) bench.modes.push_back(parse_mode(name, "--mode"));
  };
  app.add_option_function<std::vector<std::string>>("--mode", read_modes, "Modes to decode in")
      ->delimiter(',')
      ->default_str("[dense,sfi]");
  add_type_flags(app, bench.kv_types, bench.weight_types);
  app.add_option("--tier", bench.tiers, "Where the KV lies; host and disk take nine tenths of it")
      ->delimiter(',')
      ->check(CLI::IsMember({"device", "host", "disk"}));
  app.add_flag("--phases", bench.splits_time, "Split each rank's time, in one more repeat");
  app.add_flag("--kernels", command.times_kernels,
               "Also time each kernel of each kind of step alone");
  add_number(app, "--gap", bench.gap, "Steps from one slow step to the next; 0 follows the trigger",
             0, 1e6);
  add_number(app, "--acceptance", bench.acceptance, "Chance that exact mode accepts each draft", 0,
             1);
  add_number(app, "--tokens", bench.decode_tokens, "Tokens to time, rounded up to whole gaps", 1,
             1e6);
  add_number(app, "--repeats", bench.repeats, "Times to run each row", 1, 1000);
  app.add_flag_callback(
      "--real-prefill", [&bench] { bench.synthetic = false; },
      "Prefill the contexts instead of filling them with synthetic KV");
  add_number(app, "--mix", bench.mix.num_short, "Short requests to time during a long prefill", 0,
             1000);
  add_number(app, "--mix-context", bench.mix.context, "Position of that prefill", 0, kMaxContext);
  add_number(app, "--mix-interval", bench.mix.interval, "Mean seconds between the requests", 0,
             3600);
  app.add_flag("--random-weights", command.random_weights,
               "Make random weights in the model's shape; --model may then be a config.json");
  add_text_bench_flags(app, command);
  app.add_flag("--json", command.json, "Print JSON instead of a table");
  add_node_flags(app, command.node, {.mode = true, .types = true});
}

void add_eval_flags(CLI::App& app, EvalCommandSettings& command) {
  EvalSettings& eval = command.eval;
  add_repeatable(app, "-f,--file", command.files,
                 "A text file of your own, longer than the context")
      ->required();
  add_encoding_flag(app, command.encoding);
  add_number(app, "--context", eval.context, "Tokens in each document, with its answers",
             4 * kPageTokens, kMaxPositions);
  add_number(app, "--documents", eval.num_documents,
             "Contexts to prefill, for each of the three parts", 1, 1000);
  add_number(app, "--tokens", eval.num_tokens,
             "Of the text's continuation, to compare with dense; 0 for none", 0, 1e8);
  add_number(app, "--answer-tokens", eval.num_answer_tokens,
             "Of dense's answers, to compare (default: --tokens, if --context is 4096 or more)", 0,
             1e8);
  add_number(app, "--questions", eval.num_questions, "Of each task about each document; 0 for none",
             0, kMaxQuestions);
  app.add_option("--seed", eval.seed, "Chooses the stretches of text and the questions");
  add_repeatable(app, "--compare", eval.other_options,
                 "Options to try as well, such as {\"budget\":512}")
      ->expected(1)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("JSON");
  app.add_flag_callback(
      "--no-controls", [&eval] { eval.has_controls = false; }, "Leave out the simpler methods");
  app.add_flag("--json", command.json, "Print JSON instead of a table");
  add_template_flags(app, command.node);
  add_node_flags(app, command.node, {.mode = true});
}

void add_plan_flags(CLI::App& app, PlanSettings& plan) {
  Workload& work = plan.work;
  plan.model = kDefaultModel;
  app.add_option("--model", plan.model, "A checkpoint's folder or Hugging Face id, or its config");
  add_number(app, "--ranks", plan.num_ranks, "GPUs, or CPU ranks", 1, Sizing::kMostRanks);
  add_number(app, "--context", plan.context, "Tokens in a sequence (default: the checkpoint's)", 2,
             kMaxPositions);
  add_number(app, "--batch", work.batch, "Sequences decoding at once", 1, 4096);
  add_number(app, "--gap", plan.gap, "Mean steps from one slow step to the next", 1, 1e6)
      ->default_str(std::to_string(kUsualGap));
  add_number(app, "--acceptance", work.acceptance, "Chance that exact mode accepts each draft", 0,
             1);
  app.add_flag("--json", plan.json, "Print JSON instead of a table");

  app.option_defaults()->group("As the server takes them");
  add_group_flag(app, plan.group_size);
  app.add_option("--rope-scaling", plan.rope_scaling, "Rotary scaling that raises the limit")
      ->type_name("JSON");
  add_size(app, "--kv-device", plan.kv.device, "KV in each rank's device memory");
  add_size(app, "--kv-host", plan.kv.host, "KV in host memory, for each rank");
  add_size(app, "--kv-disk", plan.kv.disk, "KV on disk, for each rank");
  add_type_flags(app, plan.kv_type, plan.weight_type);
  add_number(app, "--max-chunk", work.max_chunk_rows, "Most rows of prefill in a slow step", 16,
             65536);
  for (const OptionSpec& spec : option_specs(work.options)) {
    if (!spec.has_flag || spec.name == std::string_view("min_gap")) continue;  // --gap covers it
    add_number(app, flag_of(spec.name), *std::get<int32_t*>(spec.value), spec.help, spec.min,
               spec.max);
  }
  note_own_recall(app, work.options);
  add_sparse_flag(app, work.options.sparse_prefill);
  add_hardware_flags(app, plan.hardware);
}

}  // namespace sfi
