#include <cstdio>

#include "cli/commands.h"
#include "common/machine.h"
#include "measure/bench/bench_report.h"

namespace sfi {

NodeSettings BenchCommandSettings::widest_node() const {
  NodeSettings widest = node;
  widest.weight_type = std::ranges::min(bench.weight_types);
  widest.kv_type = std::ranges::min(bench.kv_types);
  return widest;
}

void bench_command(Job& job, const BenchCommandSettings& settings) {
  if (settings.file) {
    if (std::ranges::count(settings.bench.batches, 0) > 0)
      refuse("--batch 0 does not go with --file: give a number");
    text_bench_command(job, settings);
    return;
  }
  if (settings.node.options.sparse_prefill)
    refuse("--sparse-prefill needs --file: its speed depends on the text");
  Node node(job, settings.widest_node());
  const ServedModel& model = settings.random_weights ? node.make_random_model() : node.load_model();
  node.on_first_rank([&] {
    for (const KvType type : settings.bench.kv_types)
      check_kv_type(model.checkpoint.config().heads, type);
    if (settings.node.tiers.sizes.disk == 0 && std::ranges::count(settings.bench.tiers, "disk") > 0)
      refuse("--tier disk needs a disk tier: leave out --kv-disk 0");
    const BenchSettings& bench = settings.bench;
    const bool is_on_device = bench.tiers == std::vector<std::string>{"device"};
    if (!is_on_device && std::ranges::count(bench.batches, 0) > 0)
      refuse("--batch 0 fills the device, so it does not go with --tier: give a number");
    if (settings.times_kernels && model.checkpoint.config().has_state())
      refuse("--kernels does not time windowed or DeltaNet layers: leave it out, or use --phases");
    if (settings.times_kernels && (!is_on_device || job.size() > 1 ||
                                   bench.kv_types.size() * bench.weight_types.size() > 1)) {
      refuse(
          "--kernels times one device with one type of weights and of KV: use one rank, and no "
          "--tier");
    }
  });
  node.open_kv_folder(Keeping::temporary);
  node.run_many(kMaxPositions, [&](const RunEngine& run_engine) {
    BenchReport report{.model = model.name,
                       .device = node.device().description(),
                       .num_ranks = job.size(),
                       .group_size = node.mesh().split().group_size,
                       .checkpoint_context = model.checkpoint.config().max_context(),
                       .settings = settings.bench};
    report.settings.options = model.options;
    report.settings.sizes = settings.node.tiers.sizes;
    const BenchSettings& bench = report.settings;
    std::optional<HeldModel> last_held;
    const RunEngine noting_size = [&](const Storage& storage, const auto& client) {
      run_engine(storage, [&](Engine& engine, const HeldModel& held) {
        report.weight_bytes = std::max(report.weight_bytes, held.weights.total_bytes());
        last_held.emplace(held);
        client(engine, held);
      });
    };
    report.rows = list_rows(bench, model.checkpoint.config(), node.mesh());
    run_bench(noting_size, model.checkpoint, bench, report.rows);
    report.peak_memory_bytes = peak_resident_bytes();
    if (settings.times_kernels && last_held)
      report.kernels = time_step_kernels(node.device(), *last_held, model.options, report.rows);
    if (bench.mix.num_short > 0) {
      noting_size({bench.weight_types[0], bench.kv_types[0], bench.sizes},
                  [&](Engine& engine, const HeldModel&) {
                    SfiOptions options = model.options;
                    options.mode = bench.modes.back();
                    report.mix = run_mix(engine, model.checkpoint, options, bench.mix);
                  });
    }
    std::fputs((settings.json ? report.as_json() : report.as_table()).c_str(), stdout);
  });
}

}  // namespace sfi
