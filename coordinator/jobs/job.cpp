#include "coordinator/jobs/job.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "common/utf8.h"

namespace sfi {

JobStatus parse_job_status(std::string_view name) {
  const auto* found = std::ranges::find(kJobStatusNames, name);
  if (found != kJobStatusNames.end())
    return static_cast<JobStatus>(found - kJobStatusNames.begin());
  throw InputError(
      fmt::format("'status' must be queued, running, completed, failed or cancelled, not '{}'",
                  excerpt(name)),
      "status");
}

Json JobSummary::progress_json() const {
  const std::optional<double> seconds = has_ended() ? 0 : progress.seconds_left;
  return {{"prompt_tokens", progress.prompt_tokens},
          {"prefilled_tokens", progress.prefilled_tokens},
          {"generated_tokens", progress.generated_tokens},
          {"eta_seconds", seconds ? Json(std::round(*seconds * 100) / 100) : Json()}};
}

// A result may be large, so it is not parsed only to be written again.
std::string JobSummary::to_text(std::string_view result, std::string_view partial) const {
  const Json failure = {{"message", error},
                        {"type", "server_error"},
                        {"param", nullptr},
                        {"code", status == JobStatus::failed ? "job_failed" : "job_held"}};
  Json fields = {{"id", id},
                 {"custom_id", nullptr},
                 {"metadata", Json::object()},
                 {"object", "job"},
                 {"url", url},
                 {"status", name_of(status)},
                 {"created_at", created_at},
                 {"ended_at", has_ended() ? Json(ended_at) : Json()},
                 {"progress", progress_json()},
                 {"error", error.empty() ? Json() : failure}};
  if (!labels.empty()) fields.update(Json::parse(labels));
  std::string text = dump_json(fields);
  text.pop_back();
  text.append(R"(,"partial":)").append(partial.empty() ? "null" : partial);
  return text.append(R"(,"result":)").append(result.empty() ? "null" : result).append("}");
}

std::string JobEvents::joined() const {
  std::map<int64_t, Delta> choices;
  std::istringstream all(lines);
  for (std::string line; std::getline(all, line);) {
    const Json event = Json::parse(line);
    choices[event.at("index")].append(Delta{event.at("text"), event.value("reasoning", "")});
  }
  Json list = Json::array();
  for (const auto& [index, choice] : choices)
    list.push_back({{"index", index}, {"text", choice.text}, {"reasoning", choice.reasoning}});
  return dump_json(list);
}

}  // namespace sfi
