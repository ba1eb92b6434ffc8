#include "measure/bench/time_split.h"

#include <nlohmann/json.hpp>

namespace sfi {

TimeSplit::TimeSplit(std::span<const TraceEvent> events, Clock::time_point start,
                     Clock::time_point end)
    : total_seconds_(seconds_between(start, end)) {
  for (const TraceEvent& event : events) {
    seconds_.at(static_cast<size_t>(event.phase)) +=
        seconds_between(std::clamp(event.start, start, end), std::clamp(event.end, start, end));
    const Clock::time_point middle = event.start + (event.end - event.start) / 2;
    if (!is_step(event.phase) || middle < start || middle > end) continue;
    ++(event.phase == Phase::fast_step ? num_fast_steps_ : num_slow_steps_);
    num_pairs_ += event.num_pairs;
    sent_ += event.sent;
  }
}

std::vector<std::pair<std::string, double>> TimeSplit::parts() const {
  std::vector<std::pair<std::string, double>> parts{{"matrices", slow_seconds()}};
  for (const Phase phase :
       {Phase::attention, Phase::streaming, Phase::ring, Phase::selector, Phase::gather}) {
    parts.emplace_back(name_of(phase), seconds(phase));
    parts.front().second -= seconds(phase);
  }
  parts.emplace_back("fast steps", seconds(Phase::fast_step));
  parts.emplace_back("waiting", total_seconds_ - slow_seconds() - seconds(Phase::fast_step));
  return parts;
}

std::string TimeSplit::as_text() const {
  std::string text = fmt::format(
      "{} slow step(s) of {:.1f} ms", num_slow_steps_,
      1e3 * slow_seconds() / static_cast<double>(std::max<int64_t>(num_slow_steps_, 1)));
  for (const auto& [name, part] : parts()) {
    if (const double percent = 100 * part / total_seconds_; percent >= 0.05)
      text += fmt::format(", {} {:.1f}%", name, percent);
  }
  return text;
}

Json TimeSplit::as_json() const {
  Json by_part = Json::object();
  for (const auto& [name, part] : parts()) by_part[name] = part;
  return {{"seconds", by_part},
          {"slow_steps", num_slow_steps_},
          {"fast_steps", num_fast_steps_},
          {"attended_pairs", num_pairs_},
          {"ring_bytes", sent_.ring_bytes},
          {"gather_bytes", sent_.gather_bytes},
          {"messages", sent_.num_messages}};
}

}  // namespace sfi
