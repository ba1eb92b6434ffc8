#include "measure/eval/eval_report.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "measure/eval/statistics.h"

namespace sfi {
namespace {

double ratio(auto sum, int64_t count) {
  return static_cast<double>(sum) / static_cast<double>(std::max<int64_t>(count, 1));
}

struct FidelitySummary {
  int64_t num_tokens = 0;
  Interval kl, agreement, perplexity;
  double gap = 0;

  explicit FidelitySummary(const Fidelity& fidelity) {
    for (const Distance& passage : fidelity.passages) num_tokens += passage.num_tokens;
    // Each token counts the same. The interval is from what each passage has above its share.
    const auto over_passages = [&](auto field) {
      double mean = 0;
      for (const Distance& passage : fidelity.passages) mean += ratio(passage.*field, num_tokens);
      std::vector<double> means;
      means.reserve(fidelity.passages.size());
      for (const Distance& passage : fidelity.passages) {
        const double excess =
            static_cast<double>(passage.*field) - mean * static_cast<double>(passage.num_tokens);
        means.push_back(mean + excess / ratio(num_tokens, std::ssize(fidelity.passages)));
      }
      return mean_of(means);
    };
    kl = over_passages(&Distance::kl);
    kl.low = std::max(kl.low, 0.0);
    agreement = over_passages(&Distance::num_agreeing);
    agreement = {agreement.mean, std::max(agreement.low, 0.0), std::min(agreement.high, 1.0)};
    const Interval surprise = over_passages(&Distance::surprise);
    perplexity = {std::exp(surprise.mean), std::exp(surprise.low), std::exp(surprise.high)};
    gap = ratio(num_tokens, fidelity.by_age[0].num_tokens);
  }
};

// A task counts only if dense attention answers at least half of its questions correctly.
bool counts(const TaskScore& dense) { return 2 * dense.num_right >= dense.num_asked; }

// Over the tasks that count: how many of dense's right answers this variant kept, and their total.
std::pair<int64_t, int64_t> kept_answers(const TaskScores& scores, const TaskScores& dense) {
  std::pair<int64_t, int64_t> kept;
  for (size_t task = 0; task < kTaskNames.size(); ++task) {
    if (!counts(dense.by_task[task])) continue;
    kept.first += scores.by_task[task].num_right;
    kept.second += dense.by_task[task].num_right;
  }
  return kept;
}

std::string age_name(size_t group) {
  if (group == 0) return "0";
  const int32_t first = kAges[group - 1] + 1;
  return group + 1 == kAges.size() ? fmt::format("{}+", first)
                                   : fmt::format("{}-{}", first, kAges[group]);
}

std::string with_interval(const Interval& estimate, double factor, int digits) {
  return fmt::format("{1:.{0}f} ({2:.{0}f}-{3:.{0}f})", digits, factor * estimate.mean,
                     factor * estimate.low, factor * estimate.high);
}

Json to_json(const Interval& estimate) {
  return {{"mean", estimate.mean}, {"low", estimate.low}, {"high", estimate.high}};
}

// The variant's name comes last on each line, because it may be long.
std::string fidelity_table(const EvalReport& report, const std::vector<Fidelity>& results,
                           const char* fed) {
  constexpr std::string_view kLine = "{:>25}{:>21}{:>22}{:>6}  {}\n";
  std::string text =
      fmt::format("\nFidelity on {}, over {} tokens in {} passages\n", fed,
                  FidelitySummary(results[0]).num_tokens, results[0].passages.size());
  text += fmt::format(kLine, "KL from dense, nats", "top-1 agreement, %", "perplexity", "gap", "");
  for (size_t i = 0; i < report.variants.size(); ++i) {
    const FidelitySummary summary(results[i]);
    text += fmt::format(kLine, with_interval(summary.kl, 1, 4),
                        with_interval(summary.agreement, 100, 1),
                        with_interval(summary.perplexity, 1, 2), fmt::format("{:.1f}", summary.gap),
                        report.variants[i].name);
  }
  text +=
      "\nBy steps since the last refresh: KL, top-1 agreement, and dense attention's mass in the "
      "support\n";
  for (size_t group = 1; group < kAges.size(); ++group)
    text += fmt::format("{:>21}", age_name(group));
  for (size_t i = 1; i < report.variants.size(); ++i) {
    text += "\n";
    for (size_t group = 1; group < kAges.size(); ++group) {
      const Distance& distance = results[i].by_age[group];
      const Mean& mass = results[i].kept_mass[group];
      const std::string kept =
          mass.count == 0 ? "-" : fmt::format("{:.1f}%", 100 * ratio(mass.sum, mass.count));
      text += fmt::format(
          "{:>21}",
          distance.num_tokens == 0
              ? "-"
              : fmt::format("{:.4f} {:.1f}% {}", ratio(distance.kl, distance.num_tokens),
                            100 * ratio(distance.num_agreeing, distance.num_tokens), kept));
    }
    text += "  " + report.variants[i].name;
  }
  return text + "\n";
}

std::string tasks_table(const EvalReport& report) {
  const TaskScores& dense = report.tasks[0];
  std::string text = fmt::format(
      "\nRight answers: dense's of {} for each task, and how many of those the others keep.\n"
      "A task counts (*) if dense gets at least half.\n",
      dense.by_task[0].num_asked);
  for (size_t task = 0; task < kTaskNames.size(); ++task)
    text += fmt::format("  {}{}", kTaskNames[task], counts(dense.by_task[task]) ? "*" : " ");
  text += fmt::format("{:>28}{:>6}\n", "dense's kept in those, %", "gap");
  for (size_t i = 0; i < report.variants.size(); ++i) {
    const TaskScores& scores = report.tasks[i];
    for (size_t task = 0; task < kTaskNames.size(); ++task)
      text += fmt::format("{:>{}} ", scores.by_task[task].num_right,
                          std::string_view(kTaskNames[task]).size() + 2);
    const auto [num_kept, num_right] = kept_answers(scores, dense);
    const std::string kept = fmt::format("{}/{} = {}", num_kept, num_right,
                                         with_interval(share_of(num_kept, num_right), 100, 0));
    text += fmt::format("{:>28}{:>6.1f}  {}\n", num_right == 0 ? "-" : kept,
                        ratio(scores.num_tokens, scores.num_slow_steps), report.variants[i].name);
  }
  text +=
      "\nRight answers of those asked, by the quarter of the document that holds their first "
      "fact\n";
  for (size_t i = 0; i < report.variants.size(); ++i) {
    for (const TaskScore& score : report.tasks[i].by_quarter)
      text += fmt::format("{:>10}", fmt::format("{}/{}", score.num_right, score.num_asked));
    text += fmt::format("  {}\n", report.variants[i].name);
  }
  return text;
}

Json fidelity_json(const Fidelity& fidelity) {
  const FidelitySummary summary(fidelity);
  Json ages = Json::array();
  for (size_t group = 0; group < kAges.size(); ++group) {
    const Distance& distance = fidelity.by_age[group];
    const Mean& mass = fidelity.kept_mass[group];
    if (distance.num_tokens == 0) continue;
    ages.push_back({{"steps", age_name(group)},
                    {"tokens", distance.num_tokens},
                    {"kl", ratio(distance.kl, distance.num_tokens)},
                    {"agreement", ratio(distance.num_agreeing, distance.num_tokens)},
                    {"kept_mass_tokens", mass.count},
                    {"kept_mass", mass.count == 0 ? Json() : Json(ratio(mass.sum, mass.count))}});
  }
  return {{"tokens", summary.num_tokens},
          {"passages", fidelity.passages.size()},
          {"kl", to_json(summary.kl)},
          {"agreement", to_json(summary.agreement)},
          {"perplexity", to_json(summary.perplexity)},
          {"gap", summary.gap},
          {"by_steps_since_refresh", ages}};
}

Json tasks_json(const TaskScores& scores, const TaskScores& dense) {
  Json tasks = Json::array();
  for (size_t task = 0; task < kTaskNames.size(); ++task) {
    const TaskScore& score = scores.by_task[task];
    tasks.push_back({{"task", kTaskNames[task]},
                     {"asked", score.num_asked},
                     {"right", score.num_right},
                     {"score", to_json(share_of(score.num_right, score.num_asked))},
                     {"counts", counts(dense.by_task[task])}});
  }
  Json quarters = Json::array();
  for (const TaskScore& score : scores.by_quarter)
    quarters.push_back({{"asked", score.num_asked}, {"right", score.num_right}});
  const auto [num_kept, num_right] = kept_answers(scores, dense);
  return {{"by_task", tasks},
          {"by_quarter", quarters},
          {"kept", num_kept},
          {"dense_right", num_right},
          {"kept_share", to_json(share_of(num_kept, num_right))},
          {"gap", ratio(scores.num_tokens, scores.num_slow_steps)}};
}

}  // namespace

std::string EvalReport::as_table() const {
  const SfiOptions& options = variants[1].options;
  const int64_t support = int64_t{options.sink} + options.budget + options.recent;
  std::string text = fmt::format(
      "{} at {} tokens; sfi keeps sink {} + budget {} + recent {}, and recalls {}. Brackets hold "
      "95% intervals.\n",
      model, context, options.sink, options.budget, options.recent, options.recall);
  if (4 * support > context)
    text +=
        "That is over a quarter of the context, which tests little: raise --context or lower "
        "--budget.\n";
  if (!answers.empty()) text += fidelity_table(*this, answers, "dense's answers");
  if (!fidelity.empty()) text += fidelity_table(*this, fidelity, "the text's continuation");
  if (!tasks.empty()) text += tasks_table(*this);
  return text;
}

std::string EvalReport::as_json() const {
  Json all = Json::array();
  for (size_t i = 0; i < variants.size(); ++i) {
    all.push_back({{"name", variants[i].name},
                   {"answers", answers.empty() ? Json() : fidelity_json(answers[i])},
                   {"fidelity", fidelity.empty() ? Json() : fidelity_json(fidelity[i])},
                   {"tasks", tasks.empty() ? Json() : tasks_json(tasks[i], tasks[0])}});
  }
  return dump_json({{"model", model}, {"context", context}, {"variants", all}}) + "\n";
}

}  // namespace sfi
