#include "cli/plan_command.h"

#include <cstdio>

#include "measure/plan/sizing_report.h"
#include "model/hub.h"

namespace sfi {

void plan_command(const PlanSettings& settings) {
  // Outside the braces: GCC 12 destroys `model` twice if an initialiser after it throws.
  const Hardware hardware = settings.hardware.resolve();
  SizingQuestion question{.hardware = hardware,
                          .work = settings.work,
                          .kv = settings.kv,
                          .num_ranks = settings.num_ranks,
                          .group_size = settings.group_size};
  question.model =
      ModelOutline::load(resolve_config(settings.model, HubSettings::from_environment()),
                         settings.rope_scaling, settings.kv_type);
  if (settings.weight_type == WeightType::int8) question.model.weight_type = DType::int8;
  Workload& work = question.work;
  work.options.mode = Mode::sfi;  // which the bounds are for
  work.context = settings.context.value_or(question.model.config.max_context());
  fit_recall(work.options, work.context);
  work.gap = settings.gap.value_or(std::min(kUsualGap, work.options.max_gap));
  const auto report = settings.json ? sizing_json : sizing_table;
  std::fputs(report(settings.model, Sizing::of(question)).c_str(), stdout);
}

}  // namespace sfi
