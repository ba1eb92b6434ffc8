#include "measure/plan/sizing_report.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "coordinator/engine/sparse_prefill.h"
#include "measure/plan/layouts.h"

namespace sfi {
namespace {

struct Contender {
  const char* label;
  const char* key;
  std::optional<Speed> Estimate::* speed;
};

constexpr std::array<Contender, 4> kContenders{
    {{"exact", "exact", &Estimate::exact},
     {"sfi", "sfi", &Estimate::sfi},
     {"dense", "dense", &Estimate::dense},
     {"plain tensor parallel", "tensor_parallel", &Estimate::tensor_parallel}}};

std::string time_text(double seconds) {
  if (seconds < 1) return fmt::format("{:.4g} ms", seconds * 1e3);
  if (seconds < 600) return fmt::format("{:.3g} s", seconds);
  if (seconds < 7200) return fmt::format("{:.3g} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

std::string time_text(const std::optional<Speed>& speed, Bound Speed::* bound) {
  return speed ? time_text((*speed.*bound).seconds) : "-";
}

double most_tokens_per_second(const Workload& work, const Speed& speed) {
  return static_cast<double>(work.batch) / speed.token.seconds;
}

std::string describe_setup(const std::string& model_name, const SizingQuestion& question) {
  const ModelConfig& config = question.model.config;
  const Hardware& hardware = question.hardware;
  std::string text = fmt::format(
      "{} ({}, {} layers): {} of weights, {} of {} KV a token\n"
      "{} rank(s) of {} on {} host(s), each with {}{:g} GB/s and {:g} TFLOP/s\n",
      model_name, config.model_type, config.num_layers(),
      format_bytes(question.model.weight_bytes()), format_bytes(PageLayout(config).token_bytes()),
      name_of(config.heads.kv_type), question.num_ranks, hardware.name,
      hardware.num_hosts(question.num_ranks),
      hardware.is_gpu ? format_bytes(hardware.gpu_memory) + ", " : "",
      hardware.memory_bandwidth / 1e9, hardware.peak / 1e12);
  text += fmt::format(
      "links: {:g} GB/s and {:g} us on a host, {:g} GB/s and {:g} us between hosts\n"
      "a host: up to {} rank(s), {} of memory at {:g} GB/s to each, {} of disk at {:g} GB/s\n",
      hardware.link_bandwidth / 1e9, hardware.link_latency * 1e6, hardware.network_bandwidth / 1e9,
      hardware.network_latency * 1e6, hardware.ranks_per_host, format_bytes(hardware.host_memory),
      hardware.host_bandwidth / 1e9, format_bytes(hardware.disk_space),
      hardware.disk_bandwidth / 1e9);
  return text;
}

std::string describe_fit(const Sizing& sizing) {
  const Workload& work = sizing.question.work;
  const Estimate& asked = sizing.asked;
  std::string text;
  if (asked.num_ranks > 1 && !sizing.reason.empty()) {
    text += fmt::format("The server would choose --tensor-parallel {}, since {}.\n",
                        asked.split.group_size, sizing.reason);
  }
  if (!asked.split.is_whole()) {
    text += fmt::format("weights on each rank, in groups of {}: {}\n", asked.split.group_size,
                        format_bytes(asked.weight_bytes));
  }
  for (const std::string& line : asked.budget.lines()) text += line + "\n";
  text += fmt::format("\nA batch of {} at {} tokens ", work.batch, work.context);
  if (asked.sfi) {
    text += asked.spills ? "fits, but slow steps stream part of it from the colder tiers.\n"
                         : "fits in device memory.\n";
    if (asked.sketch_bytes > 0) {
      text += fmt::format("In sfi mode, that includes a sketch of {} for each sequence's recall.\n",
                          format_bytes(asked.sketch_bytes));
    } else if (asked.recall < work.options.recall) {
      text += "In sfi mode it runs without recall, since device memory has no room for a sketch.\n";
    }
  } else {
    text += fmt::format("does not fit: {}.\n", asked.obstacle);
  }
  const int64_t limit = sizing.question.model.config.max_context();
  if (work.context > limit) {
    text += fmt::format(
        "That is past the checkpoint's limit of {} tokens: the server needs --rope-scaling.\n",
        limit);
  }
  return text;
}

std::string describe_bounds(const Sizing& sizing) {
  constexpr std::string_view kLine = "{:<24}{:>11}  {:<12}{:>11}  {:<12}{:>12}\n";
  const Workload& work = sizing.question.work;
  const Estimate& asked = sizing.asked;
  std::string text =
      fmt::format(
          "Lower bounds on time, at a gap of {}, and with {:g}% of exact's drafts right.\n"
          "A real run is slower, unless exact can copy its drafts from the context.\n",
          work.gap, 100 * work.acceptance) +
      fmt::format(kLine, "", "prefill >=", "mostly", "a token >=", "mostly", "tokens/s <=");
  for (const Contender& contender : kContenders) {
    const std::optional<Speed>& speed = asked.*contender.speed;
    text += speed ? fmt::format(kLine, contender.label, time_text(speed->prefill.seconds),
                                speed->prefill.limit, time_text(speed->token.seconds),
                                speed->token.limit,
                                fmt::format("{:.1f}", most_tokens_per_second(work, *speed)))
                  : fmt::format("{:<23}does not fit\n", contender.label);
  }
  if (work.options.sparse_prefill) {
    text += fmt::format(
        "A sparse prefill's time is an estimate, in which its last rows read {:.0f}% of their "
        "blocks.\n",
        100 * usual_read_share(work.context));
  }
  if (!asked.sfi || !asked.dense) return text;
  const auto gain = [&](const Speed& other) {
    return other.token.seconds / asked.sfi->token.seconds;
  };
  text +=
      fmt::format("By these bounds, sfi decodes at {:.2f}x the speed of dense", gain(*asked.dense));
  if (asked.tensor_parallel)
    text +=
        fmt::format(", and {:.2f}x that of plain tensor parallelism", gain(*asked.tensor_parallel));
  return text + ".\n";
}

std::string load_text(const std::optional<FullLoad>& load) {
  return load ? fmt::format("{:.0f} at {}", load->tokens_per_second(), load->batch) : "-";
}

std::string describe_layouts(const Layouts& layouts) {
  if (layouts.all.size() < 2 || !layouts.for_latency || !layouts.for_throughput) return "";
  constexpr std::string_view kLine = "{:<19}{:>10}{:>12}{:>12}{:>16}{:>16}\n";
  std::string text =
      fmt::format("{:<29}{:>24}{:>32}\n", "Bounds by layout", "a token, alone",
                  "tokens/s at the largest batch") +
      fmt::format(kLine, "--tensor-parallel", "prefill", "exact", "sfi", "exact", "sfi");
  for (const auto& [alone, exact, sfi] : layouts.all) {
    text += fmt::format(kLine, alone.split.group_size, time_text(alone.exact, &Speed::prefill),
                        time_text(alone.exact, &Speed::token), time_text(alone.sfi, &Speed::token),
                        load_text(exact), load_text(sfi));
  }
  const std::optional<Speed>& plain = layouts.all.front().alone.tensor_parallel;
  text +=
      fmt::format("{:<19}{:>10}{:>12}{:>28}\n", "plain, dense", time_text(plain, &Speed::prefill),
                  time_text(plain, &Speed::token), load_text(layouts.plain));
  return text + fmt::format(
                    "In exact mode, use --tensor-parallel {} for latency, and --tensor-parallel {} "
                    "for throughput.\n\n",
                    *layouts.for_latency, *layouts.for_throughput);
}

std::string describe_scaling(const Sizing& sizing) {
  if (!sizing.prefill_ranks || !sizing.decode_ranks)
    return fmt::format("It fits on no number of ranks up to {}.\n", Sizing::kMostRanks);
  constexpr std::string_view kLine = "{:>5}{:>7}{:>14}{:>12}{:>12}{:>12}{:>23}\n";
  std::string text = fmt::format("{:<26}{:>12}{:>12}\n", "Lower bounds", "prefill", "a token") +
                     fmt::format(kLine, "ranks", "group", "longest", "sfi", "sfi", "dense",
                                 "plain tensor parallel");
  for (const Estimate& each : sizing.by_ranks) {
    text += fmt::format(kLine, each.num_ranks, each.split.group_size, each.budget.longest,
                        time_text(each.sfi, &Speed::prefill), time_text(each.sfi, &Speed::token),
                        time_text(each.dense, &Speed::token),
                        time_text(each.tensor_parallel, &Speed::token));
  }
  return text + fmt::format(
                    "More ranks stop helping prefill at {} and decoding at {}: up to {}, none is "
                    "{:.0f}% faster. They still add room.\n",
                    *sizing.prefill_ranks, *sizing.decode_ranks, Sizing::kMostRanks,
                    100 * (Sizing::kLeastGain - 1));
}

Json tiers_json(const ByTier& counts) {
  Json json;
  for (const Tier& tier : kTiers) json[tier.name] = counts.*tier.count;
  return json;
}

Json hardware_json(const Hardware& hardware) {
  Json json{{"name", hardware.name},
            {"ranks_per_host", hardware.ranks_per_host},
            {"gpu_memory", hardware.gpu_memory},
            {"host_memory", hardware.host_memory},
            {"disk_space", hardware.disk_space}};
  for (const HardwareRate& rate : hardware_rates()) json[rate.name] = hardware.*rate.value;
  return json;
}

Json estimate_json(const Workload& work, const Estimate& estimate) {
  Json bounds;
  for (const Contender& contender : kContenders) {
    Json& entry = bounds[contender.key];
    const std::optional<Speed>& speed = estimate.*contender.speed;
    if (!speed) continue;
    entry = {{"min_prefill_seconds", speed->prefill.seconds},
             {"prefill_limit", speed->prefill.limit},
             {"min_token_seconds", speed->token.seconds},
             {"token_limit", speed->token.limit},
             {"max_tokens_per_second", most_tokens_per_second(work, *speed)}};
  }
  const KvBudget& budget = estimate.budget;
  return {{"ranks", estimate.num_ranks},
          {"tensor_parallel", estimate.split.group_size},
          {"weight_bytes_per_rank", estimate.weight_bytes},
          {"fits", estimate.sfi.has_value()},
          {"obstacle", estimate.sfi ? Json() : Json(estimate.obstacle)},
          {"spills", estimate.spills},
          {"recall", estimate.recall},
          {"sketch_bytes", estimate.sketch_bytes},
          {"pages", tiers_json(budget.pages)},
          {"bytes", tiers_json(budget.bytes)},
          {"stream_buffer_bytes", tiers_json(budget.stream_bytes)},
          {"longest_context_in_device", budget.longest_in_device},
          {"longest_context", budget.longest},
          {"slow_step_ring_bytes",
           {{"sfi", estimate.sfi_ring_bytes}, {"dense", estimate.dense_ring_bytes}}},
          {"bounds", bounds}};
}

Json load_json(const std::optional<FullLoad>& load) {
  if (!load) return {};
  return {{"batch", load->batch}, {"max_tokens_per_second", load->tokens_per_second()}};
}

Json layouts_json(Workload work, const Layouts& layouts) {
  work.batch = 1;
  Json all = Json::array();
  for (const auto& [alone, exact, sfi] : layouts.all) {
    all.push_back(estimate_json(work, alone));
    all.back()["largest_batch"] = {{"exact", load_json(exact)},
                                   {"sfi", load_json(sfi)},
                                   {"tensor_parallel", load_json(layouts.plain)}};
  }
  return all;
}

}  // namespace

std::string sizing_table(const std::string& model_name, const Sizing& sizing) {
  return describe_setup(model_name, sizing.question) + "\n" + describe_fit(sizing) + "\n" +
         describe_bounds(sizing) + "\n" + describe_layouts(Layouts::of(sizing.question)) +
         describe_scaling(sizing);
}

std::string sizing_json(const std::string& model_name, const Sizing& sizing) {
  const ModelOutline& model = sizing.question.model;
  const Workload& work = sizing.question.work;
  Json by_ranks = Json::array();
  for (const Estimate& each : sizing.by_ranks) by_ranks.push_back(estimate_json(work, each));
  const auto count = [](std::optional<int> ranks) { return ranks ? Json(*ranks) : Json(); };
  const Layouts layouts = Layouts::of(sizing.question);
  Json json = estimate_json(work, sizing.asked);
  json.update(
      {{"model", model_name},
       {"parameters", model.parameters().total},
       {"weight_bytes", model.weight_bytes()},
       {"kv_bytes_per_token", PageLayout(model.config).token_bytes()},
       {"state_bytes", sizing.asked.budget.state_bytes},
       {"saved_state_bytes", sizing.asked.budget.saved_state_bytes},
       {"checkpoint_context", model.config.max_context()},
       {"hardware", hardware_json(sizing.question.hardware)},
       {"context", work.context},
       {"batch", work.batch},
       {"gap", work.gap},
       {"acceptance", work.acceptance},
       {"layouts", layouts_json(work, layouts)},
       {"recommended_tensor_parallel",
        {{"latency", count(layouts.for_latency)}, {"throughput", count(layouts.for_throughput)}}},
       {"by_ranks", by_ranks},
       {"most_useful_ranks",
        {{"prefill", count(sizing.prefill_ranks)}, {"decode", count(sizing.decode_ranks)}}}});
  return dump_json(json) + "\n";
}

}  // namespace sfi
