// Gathers what scripts/gpu-report's parts left in a folder: sfi_gpu_summary FOLDER REPORT.json
//
// Writes the JSON, prints a summary, and exits with 1 if a part failed.
#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "common/json.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// `stem` with .status holds the exit status, the seconds taken and the limit.
Json read_part(fs::path stem) {
  if (fs::exists(stem.replace_extension(".skipped")))
    return {{"outcome", "skipped"}, {"log", contents(stem)}};
  int status = -1;
  int seconds = 0;
  int limit = 0;
  std::ifstream(stem.replace_extension(".status")) >> status >> seconds >> limit;
  const char* failure = limit > 0 && seconds >= limit ? "timed out" : "failed";
  Json part{{"outcome", status == 0 ? "passed" : failure},
            {"exit_status", status},
            {"seconds", seconds},
            {"log", contents(stem.replace_extension(".err"))}};
  const std::string output = contents(stem.replace_extension(".out"));
  const Json result = Json::parse(output, nullptr, false);
  part[result.is_object() ? "result" : "output"] = result.is_object() ? result : Json(output);
  return part;
}

std::string last_lines(const std::string& text) {
  size_t start = text.size();
  for (int count = 0; count < 8 && start != std::string::npos && start > 0; ++count)
    start = text.rfind('\n', start - 1);
  return start == std::string::npos ? text : text.substr(start);
}

std::string describe_baselines(const Json& torch, const Json& bench) {
  const Json& limits = bench.at("limits");
  constexpr std::string_view kLine = "{:<22}{:>9}{:>8}{:>11}{:>16}{:>24}\n";
  std::string text =
      fmt::format("\nPyTorch {}, for one layer:\n", torch.at("torch").get<std::string>());
  text += fmt::format(kLine, "kernel", "context", "rows", "ms", "share of limit",
                      "our speed against it");
  for (const Json& row : torch.at("rows")) {
    const double seconds = row.at("seconds");
    const double flops = row.at("flops");
    const double reading =
        row.at("bytes").get<double>() / limits.at("bytes_per_second").get<double>();
    const double computing = flops / limits.at("flops").get<double>();
    std::string ratio;
    for (const Json& own : bench.at("kernels")) {
      if (own.at("kernel") != row.at("kernel") || own.at("step") != row.value("step", "") ||
          own.at("context") != row.value("context", 0) || own.at("batch") != 1) {
        continue;
      }
      ratio = fmt::format("{:.2f}x", own.at("flops").get<double>() /
                                         own.at("seconds").get<double>() / (flops / seconds));
    }
    text += fmt::format(kLine, row.at("kernel").get<std::string>(),
                        row.contains("context") ? row.at("context").dump() : "",
                        row.at("rows").get<int64_t>(), fmt::format("{:.3f}", 1e3 * seconds),
                        fmt::format("{:.0f}% {}", 100 * std::max(reading, computing) / seconds,
                                    reading >= computing ? "bandwidth" : "peak"),
                        ratio);
  }
  return text;
}

int summarise(const fs::path& folder, const fs::path& report) {
  std::set<fs::path> stems;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    stems.insert(entry.path().stem());
  Json parts = Json::object();
  std::string text;
  std::string troubles;
  for (const fs::path& stem : stems) {
    const Json& part = parts[stem.string()] = read_part(folder / stem);
    const std::string outcome = part.at("outcome");
    const std::string log = part.at("log");
    text += fmt::format("{:<14}{}", stem.string(),
                        outcome == "skipped"
                            ? "skipped: " + log
                            : fmt::format("{} ({} s)\n", outcome, part.at("seconds").get<int>()));
    if (outcome != "passed" && outcome != "skipped")
      troubles += fmt::format("\n{} {}:\n{}{}", stem.string(), outcome,
                              last_lines(part.value("output", "")), last_lines(log));
  }
  const auto find = [&](const char* pointer) {
    return parts.value(Json::json_pointer(pointer), Json());
  };
  for (const char* pointer :
       {"/version/output", "/check/output", "/ring-bench/result/table", "/group-bench/result/table",
        "/bench/result/table", "/recall-bench/result/table"}) {
    if (const Json found = find(pointer); found.is_string())
      text += "\n" + found.get<std::string>();
  }
  if (find("/pytorch/result").is_object() && find("/bench/result").is_object())
    text += describe_baselines(find("/pytorch/result"), find("/bench/result"));
  std::fputs((text + troubles).c_str(), stdout);
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(report);
  file << dump_json({{"passed", troubles.empty()}, {"parts", parts}}) << '\n' << std::flush;
  return troubles.empty() ? 0 : 1;
}

}  // namespace
}  // namespace sfi

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("give the parts' folder and the report's file");
  return sfi::summarise(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "cannot write the GPU report: %s\n", error.what());
  return 2;
}
