// Each flag's name, range and help. Defaults come from the settings' own structs.
#pragma once

#include <array>

#include "cli/commands.h"
#include "cli/flags/kinds.h"
#include "cli/plan_command.h"

namespace sfi {

// Each function adds all of one command's flags. Parsing then writes to the settings struct.
void add_serve_flags(CLI::App& app, ServeSettings& serve);
void add_batch_flags(CLI::App& app, BatchSettings& batch);
void add_cache_flags(CLI::App& app, CacheSettings& cache);
void add_run_flags(CLI::App& app, RunSettings& run);
void add_submit_flags(CLI::App& app, SubmitSettings& submit);
void add_jobs_flags(CLI::App& app, JobsSettings& jobs);
void add_bench_flags(CLI::App& app, BenchCommandSettings& command);
void add_eval_flags(CLI::App& app, EvalCommandSettings& command);
void add_plan_flags(CLI::App& app, PlanSettings& plan);

// Which of the node's flags to leave out, because the command defines or sets them itself.
struct OwnFlags {
  bool mode = false, types = false;
};

// Call it once `--recall` is added. Without that flag, the context's length chooses the value.
void note_own_recall(CLI::App& app, SfiOptions& options);

// Groups of flags that several commands share. The node flags include the device flags.
void add_sparse_flag(CLI::App& app, bool& is_sparse);
void add_group_flag(CLI::App& app, std::optional<int>& group_size);
void add_device_flags(CLI::App& app, NodeSettings& node);
void add_node_flags(CLI::App& app, NodeSettings& node, OwnFlags own = {});
void add_template_flags(CLI::App& app, NodeSettings& node);
void add_key_flags(CLI::App& app, ApiKey& key);
void add_convert_flag(CLI::App& app, int64_t& seconds);
void add_encoding_flag(CLI::App& app, std::optional<std::string>& encoding);

// `kv` and `weights` are each a type, or a list of them.
void add_type_flags(CLI::App& app, auto& kv, auto& weights) {
  constexpr std::array kKvTypes{KvType::bf16, KvType::int8};
  constexpr std::array kWeightTypes{WeightType::stored, WeightType::int8};
  add_type(app, "--kv-dtype", kv, kKvTypes, "Type of the stored keys and values");
  add_type(app, "--weight-dtype", weights, kWeightTypes,
           "The checkpoint's own, or quantised at load");
}

}  // namespace sfi
