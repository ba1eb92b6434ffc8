#include <cstdio>

#include "cli/commands.h"
#include "comm/mpi_job.h"
#include "common/machine.h"
#include "measure/check/check.h"
#include "measure/check/kernel_speed.h"
#include "measure/check/link_speed.h"

namespace sfi {
namespace {

std::string describe_speeds(Device& device) {
  const DeviceLimits limits = device.measure_limits({});
  std::string text = fmt::format("  measured limits: {:.4g} GB/s, {:.4g} GFLOP/s\n",
                                 limits.bytes_per_second / 1e9, limits.flops / 1e9);
  for (const auto& [kernel, bound_by_memory, rate] : time_kernels(device, limits)) {
    text += fmt::format("  {:<30}{:>4.0f}% of {}\n", kernel,
                        100 * rate / (bound_by_memory ? limits.bytes_per_second : limits.flops),
                        bound_by_memory ? "bandwidth" : "peak");
  }
  return text;
}

std::string describe_transports(const Job& job, bool is_gpu) {
  const std::optional<TransportNames> names = name_transports(job);
  if (!names) return "";
  return fmt::format("  {:<30}{}\n  {:<30}{}\n", "ring transport",
                     is_gpu ? "NCCL (NCCL_DEBUG=INFO names its links)" : names->ring,
                     is_gpu ? "control transport" : "direct transport", names->direct);
}

std::string describe_links(Device& device, Links& links) {
  std::string text;
  if (links.ring.size() > 1) {
    text += "a layer's queries and partial results, by the bytes on each rank:\n";
    for (const auto& [bytes, ring, direct] : time_links(device, links.ring)) {
      text += fmt::format("  {:>10}: {:.3f} ms round the ring, {:.3f} ms directly\n",
                          format_bytes(bytes), ring * 1e3, direct * 1e3);
    }
  }
  if (links.group.size() > 1) {
    text += fmt::format("a reduction in a group of {}, by its bytes:\n", links.group.size());
    for (const auto& [bytes, seconds] : time_reductions(device, links.group))
      text += fmt::format("  {:>10}: {:.3f} ms\n", format_bytes(bytes), seconds * 1e3);
  }
  return text;
}

}  // namespace

void check_command(Job& job, const NodeSettings& settings) {
  Node node(job, settings);
  const int group_size = settings.group_size.value_or(1);
  const std::unique_ptr<Links> links = node.connect({group_size, group_size});
  std::map<std::string, Agreement> agreements;
  // With two KV heads for each member, the members exchange their heads' scores too.
  const HeadShape wide_heads{14 * group_size, 2 * group_size, 128};
  // Few kernels differ for int8, so its runs are shorter.
  const int widest = node.device().takes_head_size(256) ? 256 : 128;
  for (CheckSize size :
       {CheckSize{{9, 3, 64}, 2, 300, true}, CheckSize{wide_heads, 2, 300},
        CheckSize{{9, 3, 64, KvType::int8}, 2, 40, true, WeightType::int8},
        CheckSize{.heads = {14, 2, 128, KvType::int8}, .has_experts = true, .is_fp8 = true},
        CheckSize{.heads = {4, 2, 64},
                  .num_layers = 2,
                  .prompt_tokens = 70,
                  .has_experts = true,
                  .is_mxfp4 = true,
                  .first_mixer = Mixer::window},
        CheckSize{.heads = {4, 2, widest},
                  .num_layers = 2,
                  .prompt_tokens = 70,
                  .first_mixer = Mixer::delta}}) {
    size.tries_sparse_prefill =
        size.first_mixer != Mixer::window;  // its heads are the first's size
    for (const auto& [kernel, found] : check_kernels(node.checked_ranks(group_size), size)) {
      agreements[kernel].num_values += found.num_values;
      agreements[kernel].num_wrong += found.num_wrong;
    }
  }

  std::string report = fmt::format("rank {} on {}: {}\n  {:<30}ok\n", job.rank(), host_name(),
                                   node.device().description(), "ring and direct links");
  if (group_size > 1) {
    const int group = Mesh(job.hosts(), {group_size}).group_of(job.rank());
    report += fmt::format("  {:<30}ok\n", fmt::format("reductions in group {}", group));
  }
  report += describe_transports(job, node.has_gpu());
  for (const auto& [kernel, found] : agreements) {
    report += fmt::format("  {:<30}{}\n", kernel,
                          found.num_wrong == 0 ? "ok"
                                               : fmt::format("WRONG in {} of {} values",
                                                             found.num_wrong, found.num_values));
  }
  node.control().agree([&] { report += describe_speeds(node.device()); });
  std::vector<std::string> texts = node.control().all_gather(report);
  texts.push_back(describe_links(node.device(), *links));
  for (const std::string& text : texts) {
    if (node.is_first()) std::fputs(text.c_str(), stdout);
  }
  std::fflush(stdout);
  node.control().agree([&] { require_agreement(node.device(), agreements); });
}

}  // namespace sfi
