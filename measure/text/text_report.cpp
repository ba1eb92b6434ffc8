#include "measure/text/text_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "common/median.h"

namespace sfi {
namespace {

// The figures for one row, shared by the table and the JSON.
struct TextFigures {
  TextFigures(const TextRun& run, const TextRow& row) : speed(median(row.tokens_per_second)) {
    const auto dense = std::ranges::find_if(run.rows, [&](const TextRow& other) {
      return other.task == row.task && other.batch == row.batch;
    });
    const auto ratio = [](auto part, auto whole) {
      return whole > 0 ? std::optional(static_cast<double>(part) / static_cast<double>(whole))
                       : std::nullopt;
    };
    gain = ratio(speed, median(dense->tokens_per_second));
    const int64_t num_answers = std::ssize(row.answers);  // each begins with a slow step
    gap = ratio(row.num_tokens + num_answers, row.num_slow_steps + num_answers).value();
    acceptance = ratio(row.num_accepted, row.num_drafted);
    for (const TextAnswer& answer : row.answers) {
      num_done += int{answer.is_done};
      num_same += int{!answer.differs_at};
      num_near_ties += int{answer.is_near_tie()};
    }
  }

  double speed;
  double gap = 1;
  std::optional<double> gain, acceptance;
  int num_done = 0, num_same = 0, num_near_ties = 0;
};

double prefill_share_of_peak(const TextRun& run, double peak_flops) {
  return run.prefill_flops / (run.sparse ? run.sparse->dense_seconds : run.prefill_seconds) /
         peak_flops;
}

std::string describe_prefill(const TextRun& run, double peak_flops) {
  const int64_t num_prefilled = run.context - run.cached_tokens;
  const std::string speed =
      fmt::format("{} tokens in {:.1f} s, {:.1f} a second", num_prefilled, run.prefill_seconds,
                  static_cast<double>(num_prefilled) / run.prefill_seconds);
  const double percent = 100 * prefill_share_of_peak(run, peak_flops);
  if (!run.sparse) {
    return fmt::format("Prefill: {}, {:.0f}% of peak; {} were cached", speed, percent,
                       run.cached_tokens);
  }
  return fmt::format(
      "Sparse prefill: {}, reading {:.0f}% of the blocks; {} were cached\n"
      "That is {:.2f}x a dense one, which by its chunks at sample positions takes {:.1f} s, at "
      "{:.0f}% of peak",
      speed, 100 * run.sparse->share_read, run.cached_tokens,
      run.sparse->dense_seconds / run.prefill_seconds, run.sparse->dense_seconds, percent);
}

std::string text_run_table(const TextRun& run, double peak_flops) {
  std::string text = fmt::format("\nA document of {} tokens, {} weights, {} KV\n{}\n\n",
                                 run.context, name_of(run.storage.weights), name_of(run.storage.kv),
                                 describe_prefill(run, peak_flops));
  constexpr std::string_view kRow =
      "{:<9}{:<7}{:>5}{:>10} {:>13} {:>7}{:>9}{:>7}{:>10}{:>11}  {}\n";
  text += fmt::format(kRow, "task", "mode", "batch", "tokens/s", "range", "gain", "allowed", "gap",
                      "accepted", "task done", "same as dense");
  for (const TextRow& row : run.rows) {
    const TextFigures figures(run, row);
    const auto [slowest, fastest] = std::ranges::minmax(row.tokens_per_second);
    const bool is_dense = row.mode == Mode::dense;
    text += fmt::format(
        kRow, name_of(row.task), mode_name(row.mode), row.batch,
        fmt::format("{:.1f}", figures.speed), fmt::format("{:.1f}-{:.1f}", slowest, fastest),
        figures.gain && !is_dense ? fmt::format("{:.2f}x", *figures.gain) : "",
        row.allowed_gain ? fmt::format("{:.2f}x", *row.allowed_gain) : "",
        is_dense ? "" : fmt::format("{:.3g}", figures.gap),
        figures.acceptance ? fmt::format("{:.0f}%", 100 * *figures.acceptance) : "",
        fmt::format("{} of {}", figures.num_done, row.answers.size()),
        fmt::format("{} of {}{}", figures.num_same, row.answers.size(),
                    figures.num_near_ties > 0
                        ? fmt::format(", and {} up to a near-tie", figures.num_near_ties)
                        : ""));
  }
  return text;
}

Json text_row_json(const TextRun& run, const TextRow& row) {
  const TextFigures figures(run, row);
  const auto or_null = [](const auto& value) { return value ? Json(*value) : Json(); };
  Json answers = Json::array();
  for (const TextAnswer& answer : row.answers) {
    answers.push_back({{"request_ids", answer.request},
                       {"text", answer.text},
                       {"done", answer.is_done},
                       {"differs_at", or_null(answer.differs_at)},
                       {"dense_lead", answer.differs_at ? Json(answer.dense_lead) : Json()}});
  }
  return {{"task", name_of(row.task)},
          {"mode", mode_name(row.mode)},
          {"batch", row.batch},
          {"tokens", row.num_tokens},
          {"tokens_per_second", figures.speed},
          {"repeats", row.tokens_per_second},
          {"gain", or_null(figures.gain)},
          {"allowed_gain", or_null(row.allowed_gain)},
          {"gap", figures.gap},
          {"recall", or_null(row.recall)},
          {"drafted", row.num_drafted},
          {"copied_tokens", row.num_copied},
          {"acceptance", or_null(figures.acceptance)},
          {"disk_bytes", row.disk_bytes},
          {"done", figures.num_done},
          {"same_as_dense", figures.num_same},
          {"near_ties", figures.num_near_ties},
          {"answers", answers}};
}

}  // namespace

std::string TextReport::as_table() const {
  std::string text = fmt::format("{} on {}: {}\nMeasured peak: {:.0f} GFLOP/s\n", model,
                                 describe_layout(num_ranks, group_size), device, peak_flops / 1e9);
  for (const TextRun& run : runs) text += text_run_table(run, peak_flops);
  return text + fmt::format(
                    "\nMedians of {} repeat(s) of greedy answers of up to {} tokens. A batch {}.\n"
                    "A near-tie is a difference of under {} nats. Rank 0 used at most {}.\n",
                    settings.repeats, settings.max_tokens,
                    settings.separate_documents ? "has a copy of the document for each member"
                                                : "shares the document",
                    kNearTieNats, format_bytes(peak_memory_bytes));
}

std::string TextReport::as_json() const {
  Json documents = Json::array();
  for (const TextRun& run : runs) {
    Json rows = Json::array();
    for (const TextRow& row : run.rows) rows.push_back(text_row_json(run, row));
    documents.push_back({{"context", run.context},
                         {"weight_dtype", name_of(run.storage.weights)},
                         {"kv_dtype", name_of(run.storage.kv)},
                         {"cached_tokens", run.cached_tokens},
                         {"prefill_seconds", run.prefill_seconds},
                         {"prefill_share_of_peak", prefill_share_of_peak(run, peak_flops)},
                         {"rows", rows},
                         {"token_ids", run.document}});
    if (!run.sparse) continue;
    documents.back()["sparse_prefill"] = {{"share_read", run.sparse->share_read},
                                          {"dense_seconds", run.sparse->dense_seconds}};
  }
  return dump_json({{"model", model},
                    {"device", device},
                    {"ranks", num_ranks},
                    {"tensor_parallel", group_size},
                    {"peak_flops", peak_flops},
                    {"max_tokens", settings.max_tokens},
                    {"separate_documents", settings.separate_documents},
                    {"peak_memory_bytes", peak_memory_bytes},
                    {"documents", documents}}) +
         "\n";
}

}  // namespace sfi
