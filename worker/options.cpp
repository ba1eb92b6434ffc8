#include "worker/options.h"

#include <algorithm>
#include <array>

#include "common/error.h"
#include "common/utf8.h"

namespace sfi {

std::string_view mode_name(Mode mode) {
  constexpr std::array kNames{"sfi", "dense", "exact"};
  return kNames.at(static_cast<size_t>(mode));
}

Mode parse_mode(const std::string& name, const std::string& field) {
  for (const Mode mode : {Mode::sfi, Mode::exact, Mode::dense}) {
    if (name == mode_name(mode)) return mode;
  }
  throw InputError(fmt::format("'{}' names the mode \"{}\", but the modes are sfi, exact and dense",
                               field, excerpt(name)),
                   field);
}

std::vector<OptionSpec> option_specs(SfiOptions& options) {
  constexpr double kMaxTokens = 1 << 24;
  SelectorOptions& selector = options.selector;
  return {
      {"sink", "Leading tokens always kept", &options.sink, 0, kMaxTokens, true},
      {"recent", "Trailing tokens always kept", &options.recent, 1, kMaxTokens, true},
      {"budget", "Tokens selected for each layer and KV head", &options.budget, 0, kMaxTokens,
       true},
      {"recall", "Dropped tokens that each fast step of sfi mode looks up for itself",
       &options.recall, 0, 4096, true},
      {"min_gap", "A sentence start sooner than this after a slow step is ignored",
       &options.min_gap, 1, kMaxTokens, true},
      {"max_gap", "A slow step comes after at most this many steps", &options.max_gap, 1,
       kMaxTokens, true},
      {"prompt_rows", "Trailing prompt tokens that choose the first support", &options.prompt_rows,
       1, 64, false},
      {"alpha", "Exponent of the power mean over rows", &selector.alpha, 0.1, 4, false},
      {"prior_max", "Largest weight of the prior", &selector.prior_max, 0, 1, false},
      {"nms", "Strength of Soft-NMS", &selector.nms, 0, 100, false},
      {"nms_radius", "Reach of Soft-NMS", &selector.nms_radius, 0, kPageTokens, false},
      {"exclusivity", "How hard heads are pushed apart", &selector.exclusivity, 0, 100, false},
      {"exclusivity_temperature", "Softness of the heads' shares",
       &selector.exclusivity_temperature, 0.01, 100, false},
      {"follow", "Share of a candidate's score that the next token gets", &options.follow, 0, 1,
       false},
      {"follow_decay", "What is left of that at each further token", &options.follow_decay, 0, 0.99,
       false},
      {"memory", "Share of a selected token's score that lasts to the next slow step",
       &options.memory, 0, 1, false},
      {"recency", "Least score of a candidate, times its distance", &options.recency, 0, 100,
       false},
      {"sparse_threshold", "The higher it is, the fewer blocks a sparse prefill reads",
       &options.sparse_threshold, 0, 1, false},
  };
}

void read_options(const JsonField& object, SfiOptions& options,
                  std::span<const std::string_view> others) {
  const std::vector<OptionSpec> specs = option_specs(options);
  for (const std::string& key : object.keys()) {
    const JsonField field = object.at(key);
    const auto spec = std::ranges::find(specs, key, &OptionSpec::name);
    options.has_own_prompt_rows |= key == "prompt_rows";
    options.has_own_budget |= key == "budget";
    options.has_own_recall |= key == "recall";
    if (key == "mode") {
      options.mode = parse_mode(field.string(), field.path());
    } else if (key == "sparse_prefill") {
      options.sparse_prefill = field.boolean();
    } else if (spec == specs.end()) {
      if (std::ranges::find(others, key) != others.end()) continue;
      std::string known = "mode, sparse_prefill";
      for (const OptionSpec& each : specs) known.append(", ").append(each.name);
      for (const std::string_view other : others) known.append(", ").append(other);
      field.reject("is not an option; the options are " + known);
    } else if (int32_t* const* integer = std::get_if<int32_t*>(&spec->value)) {
      **integer = static_cast<int32_t>(
          field.integer(static_cast<int64_t>(spec->min), static_cast<int64_t>(spec->max)));
    } else {
      *std::get<float*>(spec->value) = static_cast<float>(field.number(spec->min, spec->max));
    }
  }
}

void fit_prompt_rows(SfiOptions& options, const ModelConfig& config) {
  const int num_layers = std::max(config.num_layers(Mixer::full), 1);
  if (!options.has_own_prompt_rows)
    options.prompt_rows = std::min({kUsualPromptRows, num_layers, options.recent});
}

void fit_recall(SfiOptions& options, int64_t prompt_tokens) {
  if (options.has_own_recall || options.recall == 0) return;
  options.recall = 512;
  for (const int64_t step : {12 << 10, 24 << 10}) options.recall *= prompt_tokens >= step ? 2 : 1;
}

void check_options(const SfiOptions& options) {
  if (!options.has_own_prompt_rows || options.recent >= options.prompt_rows) return;
  throw InputError(fmt::format("'recent' is {}, but must be at least 'prompt_rows', which is {}",
                               options.recent, options.prompt_rows),
                   "sfi.recent");
}

}  // namespace sfi
