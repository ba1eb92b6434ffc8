// `sfi bench --file`.
#include <cstdio>

#include "cli/commands.h"
#include "common/machine.h"
#include "measure/instruments.h"
#include "measure/text/text_report.h"

namespace sfi {
namespace {

// The other modes are compared with `dense`, so it always runs, and first.
TextBenchSettings text_settings_of(const BenchCommandSettings& command) {
  const BenchSettings& bench = command.bench;
  TextBenchSettings text = command.text;
  text.modes = {Mode::dense};
  std::ranges::remove_copy(bench.modes, std::back_inserter(text.modes), Mode::dense);
  text.batches = bench.batches;
  text.max_tokens = bench.decode_tokens;
  text.repeats = bench.repeats;
  return text;
}

}  // namespace

void text_bench_command(Job& job, const BenchCommandSettings& settings) {
  const BenchSettings& bench = settings.bench;
  NodeSettings node_settings = settings.widest_node();
  node_settings.chats = true;
  Node node(job, node_settings);
  std::string text;
  node.on_first_rank(
      [&] { text = read_document_file(*settings.file, {.encoding = settings.encoding}); });
  const ServedModel& model = node.load_model();
  std::vector<BenchDocument> documents;
  node.on_first_rank([&] {
    for (const KvType type : bench.kv_types) check_kv_type(model.checkpoint.config().heads, type);
    for (const int64_t context : bench.contexts) documents.emplace_back(model, text, context);
  });
  node.open_kv_folder(settings.node.tiers.folder ? Keeping::kept : Keeping::temporary);
  node.run_many(model.max_context, [&](const RunEngine& run_engine) {
    TextReport report{model.name, node.device().description(),
                      job.size(), node.mesh().split().group_size,
                      0,          text_settings_of(settings)};
    const auto run = [&](const Storage& storage, const BenchDocument& document) {
      run_engine(storage, [&](Engine& engine, const HeldModel& held) {
        for (int trial = 0; trial < 3 && report.runs.empty(); ++trial)
          report.peak_flops = std::max(report.peak_flops, measure_limits(engine, 0, false).flops);
        report.runs.push_back(run_text_bench(engine, held, model, document, report.settings));
        report.runs.back().storage = storage;
      });
    };
    for (const WeightType weights : bench.weight_types) {
      for (const KvType kv : bench.kv_types) {
        for (const BenchDocument& document : documents)
          run({weights, kv, settings.node.tiers.sizes}, document);
      }
    }
    report.peak_memory_bytes = peak_resident_bytes();
    std::fputs((settings.json ? report.as_json() : report.as_table()).c_str(), stdout);
  });
}

}  // namespace sfi
