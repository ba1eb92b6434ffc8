#include "measure/eval/eval.h"

#include <nlohmann/json.hpp>

#include "common/random.h"
#include "measure/eval/fidelity.h"

namespace sfi {

std::vector<Variant> list_variants(const SfiOptions& options, const Storage& storage,
                                   const EvalSettings& settings) {
  std::vector<Variant> variants;
  const auto add = [&](const std::string& name) -> SfiOptions& {
    SfiOptions& added = variants.emplace_back(Variant{name, options}).options;
    added.mode = Mode::sfi;
    return added;
  };
  add("dense").mode = Mode::dense;
  variants.front().options.sparse_prefill = false;
  std::string name = "dense";
  if (storage.is_rounded())
    name += fmt::format(", {} weights, {} KV", name_of(storage.weights), name_of(storage.kv));
  if (options.sparse_prefill) name += ", sparse prefill";
  if (name != "dense") add(name).mode = Mode::dense;
  add("sfi");
  for (const std::string& text : settings.other_options) {
    const Json parsed = parse_json(text, "--compare");
    read_options({parsed, "--compare"}, add(dump_json(parsed)));
    check_options(variants.back().options);
  }
  if (!settings.has_controls) return variants;
  SfiOptions& window = add("window only");
  window.recall = 0;
  window.recent += std::exchange(window.budget, 0);

  SfiOptions& plain = add("plain top-k");
  plain.selector.prior_max = plain.selector.nms = plain.selector.exclusivity = 0;
  plain.drop_last_steps();
  plain.recall = 0;

  SfiOptions& stale = add("no refresh");
  stale.recall = 0;
  stale.min_gap = stale.max_gap = 2 * kPageTokens;  // longer than any answer here
  return variants;
}

void give_options(SequenceRequest& request, const SfiOptions& options) {
  request.settings.options = options;
  request.names = PageNames::of(request.prompt, options.sparse_prefill ? "sparse" : "");
}

std::span<const Token> EvalParts::stretch(int64_t document, int64_t length) const {
  const double place = (static_cast<double>(document) + random_unit(settings.seed, document) / 2) /
                       static_cast<double>(settings.num_documents);
  return text.subspan(static_cast<size_t>(place * static_cast<double>(std::ssize(text) - length)),
                      length);
}

void check_eval(const EvalParts& parts) {
  const int64_t context = parts.settings.context;
  if (context > parts.model.max_context) {
    refuse("--context {} is past the model's {} tokens: lower it, or see --rope-scaling", context,
           parts.model.max_context);
  }
  if (std::ssize(parts.text) < context) {
    refuse(
        "the text has {} tokens, and a context of {} needs as many: give a longer --file, or lower "
        "--context",
        parts.text.size(), context);
  }
  if (parts.settings.num_questions > 0 && !parts.model.chat_template)
    refuse("the tasks need a chat template: give --chat-template, or set --questions 0");
  check_fidelity(parts);
  parts.with_tested([&](Engine& engine) {
    for (const Variant& variant : parts.variants) {
      engine.check_fits(variant.options, context - 1);
      if (!engine.settings().scheduler.fits_sketches(variant.options, context + kPageTokens))
        refuse("the sketch of {} tokens does not fit: raise --kv-device, or set --recall 0",
               context);
    }
  });
}

}  // namespace sfi
