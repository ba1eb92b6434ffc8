// The flags that set up a rank, which several commands share.
#include <nlohmann/json.hpp>

#include "cli/flags/flags.h"

namespace sfi {
namespace {

void add_option_flags(CLI::App& app, SfiOptions& options, bool with_mode) {
  app.option_defaults()->group("Slow-Fast Inference");
  const auto read_selector = [&options](const std::string& text) {
    const Json parsed = parse_json(text, "--selector");
    read_options({parsed, "--selector"}, options);
  };
  std::string others;
  for (const OptionSpec& spec : option_specs(options)) {
    if (!spec.has_flag) others += std::string(others.empty() ? "" : ", ") + spec.name;
  }
  app.add_option_function<std::string>("--selector", read_selector, "Any of " + others)
      ->type_name("JSON");
  if (with_mode) {
    const auto read_mode = [&options](const std::string& name) {
      options.mode = parse_mode(name, "--mode");
    };
    app.add_option_function<std::string>("--mode", read_mode, "exact, sfi or dense")
        ->default_str(std::string(mode_name(options.mode)));
  }
  for (const OptionSpec& spec : option_specs(options)) {
    if (!spec.has_flag) continue;
    add_number(app, flag_of(spec.name), *std::get<int32_t*>(spec.value), spec.help, spec.min,
               spec.max);
  }
  app.get_option("--budget")->each([&options](const std::string&) {
    options.has_own_budget = true;
  });
  note_own_recall(app, options);
  add_sparse_flag(app, options.sparse_prefill);
}

}  // namespace

void note_own_recall(CLI::App& app, SfiOptions& options) {
  app.get_option("--recall")
      ->default_str("512 to 2048, by the context")
      ->each([&options](const std::string&) { options.has_own_recall = true; });
}

void add_sparse_flag(CLI::App& app, bool& is_sparse) {
  app.add_flag("--sparse-prefill", is_sparse, "Prefill long prompts faster, and approximately");
}

void add_group_flag(CLI::App& app, std::optional<int>& group_size) {
  add_number(app, "--tensor-parallel", group_size,
             "Ranks in a group that splits the weights (default: the fewest that fit)", 1, 1024);
}

void add_device_flags(CLI::App& app, NodeSettings& node) {
  app.add_option("--device", node.device, "Where to run")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  add_group_flag(app, node.group_size);
  add_number(app, "--threads", node.threads, "For each rank (default: its share of the cores)", 1,
             1024);
  add_number(app, "--peer-timeout", node.peer_timeout,
             "Seconds of silence that mean a rank is lost", 1, 1e6);
}

void add_node_flags(CLI::App& app, NodeSettings& node, OwnFlags own) {
  app.option_defaults()->group("Model and machine");
  app.add_option("--model", node.model, "A checkpoint's folder or Hugging Face id");
  add_number(app, "--max-context", node.max_context,
             "Most tokens in a prompt and its answer (default: the checkpoint's)", 2,
             kMaxPositions);
  app.add_option("--rope-scaling", node.rope_scaling,
                 R"(Rotary scaling that raises the limit, such as {"rope_type":"yarn","factor":4})")
      ->type_name("JSON");
  add_device_flags(app, node);
  KvSizes& sizes = node.tiers.sizes;
  add_size(app, "--kv-device", sizes.device,
           "KV in each rank's device memory, such as 512MiB (default: from what is free)");
  add_size(app, "--kv-host", sizes.host,
           "KV in its pinned host memory (default: from what is free; none on a CPU)");
  add_size(app, "--kv-disk", sizes.disk,
           "KV on its disk; 0 stores none (default: its share of a tenth of what is free)");
  app.add_option("--kv-dir", node.tiers.folder,
                 "Folder for that (default: inside --state-dir, else ~/.local/state/sfi/kv)");
  add_number(app, "--kv-retention", node.engine.scheduler.page_retention,
             "Seconds to keep a stored page after its last use", 1, 1e9);
  if (!own.types) add_type_flags(app, node.kv_type, node.weight_type);
  add_number(app, "--latency-target", node.engine.scheduler.latency_target,
             "Seconds that a slow step, or a run of fast steps, should take", 0, 1e6);
  add_number(app, "--max-chunk", node.max_chunk_rows,
             "Most rows of prefill in a slow step (default: from the ranks and the device)", 16,
             65536);
  const auto fix_speeds = [&node](const std::array<double, 2>& speeds) {
    node.engine.scheduler.fixed_speeds = {speeds[0] * 1e9, speeds[1] * 1e12};
  };
  app.add_option_function<std::array<double, 2>>(
         "--fixed-speeds", fix_speeds,
         "Plan by these speeds, not by measured times, so that runs repeat")
      ->type_name("GB/S,TFLOP/S")
      ->delimiter(',')
      ->check(within(1e-6, 1e9));
  app.add_option("--trace", node.trace_file, "Write a timeline of all ranks, for Perfetto")
      ->type_name("FILE");
  add_option_flags(app, node.options, !own.mode);
}

void add_template_flags(CLI::App& app, NodeSettings& node) {
  app.add_option("--chat-template", node.chat_template,
                 "A Jinja file, or its text, in place of the checkpoint's");
  app.add_option("--chat-template-kwargs", node.template_variables,
                 R"(The template's variables, such as {"enable_thinking":false})")
      ->type_name("JSON");
}

}  // namespace sfi
