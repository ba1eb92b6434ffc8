#include "measure/bench/bench_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/median.h"

namespace sfi {
namespace {

double tokens_per_second(const BenchRow& row, double seconds) {
  return static_cast<double>(row.tokens) / seconds;
}

// The least value that `percent` of them do not exceed.
double percentile(std::vector<double> values, int64_t percent) {
  std::ranges::sort(values);
  return values.at(ceil_div(percent * std::ssize(values), 100) - 1);
}

std::string describe_mix(const MixResult& mix, const MixSettings& settings) {
  std::string text = fmt::format(
      "{} requests of {} + {} tokens, one every {:g} s on average, during a prefill from position "
      "{} to {} ({:.1f} tokens/s meanwhile):\n{:<24}{:>8}{:>8}\n",
      settings.num_short, settings.prompt_tokens, settings.answer_tokens, settings.interval,
      mix.first_position, mix.last_position, mix.prefill_tokens_per_second, "seconds", "p50",
      "p99");
  for (const auto& [name, values] : {std::pair{"to the first token", &mix.first_token_seconds},
                                     {"between tokens", &mix.between_tokens_seconds}}) {
    text += fmt::format("{:<24}{:>8.3f}{:>8.3f}\n", name, percentile(*values, 50),
                        percentile(*values, 99));
  }
  return text;
}

Json mix_json(const MixResult& mix) {
  const auto spread = [](const std::vector<double>& values) {
    return Json{
        {"p50", percentile(values, 50)}, {"p99", percentile(values, 99)}, {"count", values.size()}};
  };
  return {{"first_token_seconds", spread(mix.first_token_seconds)},
          {"between_tokens_seconds", spread(mix.between_tokens_seconds)},
          {"prefill_tokens_per_second", mix.prefill_tokens_per_second},
          {"first_position", mix.first_position},
          {"last_position", mix.last_position}};
}

double share_of_limit(const BenchRow& row) {
  std::vector<double> shares(row.seconds.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    const DeviceLimits& limits = row.limits[i];
    shares[i] = (row.is_prefill ? row.flops / limits.flops : row.bytes / limits.bytes_per_second) /
                row.seconds[i];
  }
  return median(shares);
}

// Of the slow steps alone.
double share_of_disk(const BenchRow& row) {
  std::vector<double> shares(row.slow_seconds.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    shares[i] = static_cast<double>(row.disk_bytes) / row.slow_seconds[i] /
                row.limits[i].disk_bytes_per_second;
  }
  return median(shares);
}

bool reads_disk(const BenchRow& row) {
  // The tokens of exact mode do not show where a slow step starts.
  return row.mode != Mode::exact && row.disk_bytes > 0 &&
         row.limits.front().disk_bytes_per_second > 0;
}

// Over 1 if the gather reads pages again.
double disk_reads_per_byte(const BenchRow& row) {
  return static_cast<double>(row.disk_bytes) /
         static_cast<double>(row.num_slow_steps * row.kv_bytes);
}

MachineLimits median_limits(const std::vector<BenchRow>& rows) {
  const auto median_of = [&](double MachineLimits::* field) {
    std::vector<double> values;
    for (const BenchRow& row : rows) {
      for (const MachineLimits& limits : row.limits) {
        if (limits.*field > 0) values.push_back(limits.*field);
      }
    }
    return median(values);
  };
  return {{median_of(&MachineLimits::bytes_per_second), median_of(&MachineLimits::flops)},
          median_of(&MachineLimits::disk_bytes_per_second)};
}

// Empty for the checkpoint's own weights, with bf16 KV in the tiers that the flags give.
std::string held_as(const BenchRow& row) {
  std::vector<std::string> parts;
  if (row.storage.weights == WeightType::int8) parts.emplace_back("int8 weights");
  if (row.storage.kv == KvType::int8) parts.emplace_back("int8 KV");
  if (row.tier != "device") parts.push_back(row.tier + " tier");
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::optional<double> gain_over_dense(const BenchRow& row, const std::vector<BenchRow>& rows) {
  const auto dense = std::ranges::find_if(rows, [&](const BenchRow& other) {
    return !other.is_prefill && other.mode == Mode::dense && other.context == row.context &&
           other.batch == row.batch && held_as(other) == held_as(row);
  });
  if (row.mode == Mode::dense || dense == rows.end()) return std::nullopt;
  return median(dense->seconds) / median(row.seconds);
}

int64_t largest(const std::vector<BenchRow>& rows, int64_t BenchRow::* field) {
  int64_t most = 0;
  for (const BenchRow& row : rows) most = std::max(most, row.*field);
  return most;
}

std::vector<std::string> method_notes(const BenchReport& report) {
  const BenchSettings& settings = report.settings;
  const SfiOptions& options = settings.options;
  std::vector<std::string> notes{
      fmt::format("Medians of {} repeat(s) on random prompts.", settings.repeats),
      "Each share is of the limit measured just before and after that row.",
      settings.synthetic
          ? "Decoding starts from synthetic KV, not from a prefill, so recency is off."
          : "Decoding starts from a real prefill.",
      fmt::format(
          "sfi keeps sink {} + budget {} + recent {}, and recalls {}; {}.", options.sink,
          options.budget, options.recent,
          options.has_own_recall ? fmt::to_string(options.recall) : "its default for each context",
          settings.gap > 0 ? fmt::format("the gap is fixed at {}", settings.gap)
                           : "slow steps follow the trigger")};
  if (std::ranges::count(report.rows, Mode::exact, &BenchRow::mode) > 0) {
    notes.push_back(
        fmt::format("exact accepts each draft with a chance of {:g}, and chooses its own gap.",
                    settings.acceptance));
  }
  if (largest(report.rows, &BenchRow::context) > report.checkpoint_context) {
    notes.push_back(fmt::format("Some rows pass the checkpoint's context limit of {} tokens.",
                                report.checkpoint_context));
  }
  return notes;
}

std::string describe_rows(const std::vector<BenchRow>& rows) {
  const MachineLimits limits = median_limits(rows);
  std::string text = fmt::format("Measured limits: {:.1f} GB/s, {:.0f} GFLOP/s\n\n",
                                 limits.bytes_per_second / 1e9, limits.flops / 1e9);
  constexpr std::string_view kLine =
      "{:<8}{:<6}{:>9}{:>6}{:>6}{:>10}{:>18}{:>10}{:>16}{:>10}{:>9}{}\n";
  text += fmt::format(kLine, "work", "mode", "context", "batch", "gap", "tokens/s", "range",
                      "MB/token", "share of limit", "vs dense", "fast ms", "");
  for (const BenchRow& row : rows) {
    const std::optional<double> gain = gain_over_dense(row, rows);
    text += fmt::format(
        kLine, row.is_prefill ? "prefill" : "decode", mode_name(row.mode), row.context, row.batch,
        row.mode != Mode::dense ? fmt::format("{:.3g}", row.gap) : "",
        fmt::format("{:.1f}", tokens_per_second(row, median(row.seconds))),
        fmt::format("{:.1f}-{:.1f}", tokens_per_second(row, std::ranges::max(row.seconds)),
                    tokens_per_second(row, std::ranges::min(row.seconds))),
        row.is_prefill ? ""
                       : fmt::format("{:.1f}", row.bytes / 1e6 / static_cast<double>(row.tokens)),
        fmt::format("{:.0f}% {}", 100 * share_of_limit(row), row.is_prefill ? "peak" : "bandwidth"),
        gain ? fmt::format("{:.2f}x", *gain) : "",
        row.fast_seconds.empty() ? "" : fmt::format("{:.2f}", 1e3 * median(row.fast_seconds)),
        held_as(row).empty() ? "" : "  " + held_as(row));
    for (size_t rank = 0; rank < row.splits.size(); ++rank)
      text += fmt::format("  rank {}: {}\n", rank, row.splits[rank].as_text());
    if (row.lacks_sketch) text += "  it ran without recall: raise --kv-device for its sketches\n";
    if (row.allowed_gain)
      text += fmt::format("  the costs of its steps and the acceptance allow {:.2f}x\n",
                          *row.allowed_gain);
    if (!reads_disk(row)) continue;
    text += fmt::format(
        "  each slow step reads {:.0f}% of the KV from the disk, at {:.0f}% of its {:.2f} GB/s\n",
        100 * disk_reads_per_byte(row), 100 * share_of_disk(row),
        limits.disk_bytes_per_second / 1e9);
  }
  return text;
}

std::string describe_kernels(const std::vector<KernelTime>& kernels, const DeviceLimits& limits) {
  constexpr std::string_view kLine = "{:<10}{:>9}{:>6}{:>6}  {:<22}{:>11}{:>16}\n";
  std::string text =
      fmt::format(kLine, "step", "context", "batch", "rows", "kernel", "ms", "share of limit");
  for (const KernelTime& each : kernels) {
    text += fmt::format(kLine, each.step, each.context, each.batch, each.rows, each.kernel,
                        fmt::format("{:.3f}", 1e3 * each.seconds),
                        fmt::format("{:.0f}% {}", 100 * each.share_of(limits),
                                    each.is_bound_by_memory(limits) ? "bandwidth" : "peak"));
  }
  return text;
}

Json kernels_json(const std::vector<KernelTime>& kernels, const DeviceLimits& limits) {
  Json all = Json::array();
  for (const KernelTime& each : kernels) {
    all.push_back({{"step", each.step},
                   {"context", each.context},
                   {"batch", each.batch},
                   {"rows", each.rows},
                   {"kernel", each.kernel},
                   {"seconds", each.seconds},
                   {"bytes", each.bytes},
                   {"flops", each.flops},
                   {"limit", each.is_bound_by_memory(limits) ? "bandwidth" : "peak"},
                   {"share_of_limit", each.share_of(limits)}});
  }
  return all;
}

}  // namespace

std::string BenchReport::as_table() const {
  std::string text =
      fmt::format("{} on {}: {}\n", model, describe_layout(num_ranks, group_size), device);
  if (!rows.empty()) text += describe_rows(rows);
  if (!kernels.empty()) text += "\n" + describe_kernels(kernels, median_limits(rows));
  if (mix)
    text += "\n" + describe_mix(*mix, settings.mix) +
            "The context before that prefill is synthetic KV.\n";
  if (rows.empty()) return text;
  text += fmt::format("\nPeak memory of rank 0: {}, for {} of weights and {} of KV on all ranks.\n",
                      format_bytes(peak_memory_bytes), format_bytes(weight_bytes),
                      format_bytes(largest(rows, &BenchRow::kv_bytes)));
  for (const std::string& note : method_notes(*this)) text += note + "\n";
  return text;
}

std::string BenchReport::as_json() const {
  const MachineLimits limits = median_limits(rows);
  Json all_rows = Json::array();
  for (const BenchRow& row : rows) {
    Json entry = {{"work", row.is_prefill ? "prefill" : "decode"},
                  {"mode", mode_name(row.mode)},
                  {"context", row.context},
                  {"batch", row.batch},
                  {"weight_dtype", name_of(row.storage.weights)},
                  {"kv_dtype", name_of(row.storage.kv)},
                  {"tier", row.tier},
                  {"tokens", row.tokens},
                  {"seconds", row.seconds},
                  {"tokens_per_second", tokens_per_second(row, median(row.seconds))},
                  {"share_of_limit", share_of_limit(row)},
                  {"kv_bytes", row.kv_bytes}};
    if (row.is_prefill) {
      entry["flops"] = row.flops;
    } else {
      entry.update({{"gap", row.gap},
                    {"bytes_read", row.bytes},
                    {"ring_bytes", row.traffic.ring_bytes},
                    {"gather_bytes", row.traffic.gather_bytes}});
    }
    if (reads_disk(row)) {
      entry.update({{"disk_bytes", row.disk_bytes},
                    {"share_read_from_disk", disk_reads_per_byte(row)},
                    {"share_of_disk_limit", share_of_disk(row)}});
    }
    if (!row.fast_seconds.empty()) entry["fast_step_seconds"] = median(row.fast_seconds);
    for (const TimeSplit& split : row.splits) entry["by_rank"].push_back(split.as_json());
    if (const auto gain = gain_over_dense(row, rows)) entry["gain_over_dense"] = *gain;
    if (row.mode == Mode::sfi) entry["recall"] = settings_for(row, settings).options.recall;
    if (row.allowed_gain) entry["allowed_gain"] = *row.allowed_gain;
    all_rows.push_back(std::move(entry));
  }
  return dump_json({{"model", model},
                    {"device", device},
                    {"ranks", num_ranks},
                    {"tensor_parallel", group_size},
                    {"limits",
                     {{"bytes_per_second", limits.bytes_per_second},
                      {"flops", limits.flops},
                      {"disk_bytes_per_second", limits.disk_bytes_per_second}}},
                    {"rows", all_rows},
                    {"kernels", kernels_json(kernels, limits)},
                    {"table", as_table()},
                    {"mix", mix ? mix_json(*mix) : Json()},
                    {"weight_bytes", weight_bytes},
                    {"peak_memory_bytes", peak_memory_bytes},
                    {"notes", method_notes(*this)}}) +
         "\n";
}

}  // namespace sfi
