#include <cstdio>

#include "cli/commands.h"
#include "measure/eval/eval_report.h"

namespace sfi {

void eval_command(Job& job, const EvalCommandSettings& settings) {
  NodeSettings node_settings = settings.node;
  node_settings.chats = settings.eval.num_questions > 0 || settings.eval.answer_tokens() > 0;
  Node node(job, node_settings);
  std::string text;
  std::vector<Variant> variants;
  node.on_first_rank([&] {
    if (settings.eval.num_questions == 0 && settings.eval.num_tokens == 0 &&
        settings.eval.answer_tokens() == 0)
      refuse("--tokens and --questions are both 0, which leaves nothing to measure: raise one");
    variants = list_variants(settings.node.options, settings.node.storage(), settings.eval);
    for (const std::string& path : settings.files)
      text += read_document_file(path, {.encoding = settings.encoding}) + "\n\n";
  });
  const ServedModel& model = node.load_model();
  for (Variant& variant : variants) {
    fit_prompt_rows(variant.options, model.checkpoint.config());
    fit_recall(variant.options, settings.eval.context);
  }
  node.open_kv_folder(Keeping::kept);
  const auto evaluate = [&](const WithEngine& with_reference, const WithEngine& with_tested) {
    const std::vector<Token> tokens =
        model.tokenizer().encode(text, {.add_special_tokens = false, .match_special = false});
    const EvalParts parts{with_reference, with_tested, model, settings.eval, variants, tokens};
    check_eval(parts);
    const EvalReport report{model.name,       settings.eval.context,  variants,
                            run_tasks(parts), measure_answers(parts), measure_fidelity(parts)};
    std::fputs((settings.json ? report.as_json() : report.as_table()).c_str(), stdout);
  };
  node.run_many(model.max_context, [&](const RunEngine& run_engine) {
    const auto started_with = [&](const Storage& storage) -> WithEngine {
      return [&, storage](const auto& client) {
        run_engine(storage, [&](Engine& engine, const HeldModel&) { client(engine); });
      };
    };
    const Storage tested = settings.node.storage();
    // Two engines take turns, since the device may hold only one.
    if (tested.is_rounded()) {
      evaluate(started_with({.sizes = tested.sizes}), started_with(tested));
      return;
    }
    started_with(tested)([&](Engine& engine) {
      const WithEngine running = [&](const auto& client) { client(engine); };
      evaluate(running, running);
    });
  });
}

}  // namespace sfi
