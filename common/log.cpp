#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <memory>

#include "common/utf8.h"

namespace sfi {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("sfi", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made.set_pattern("%H:%M:%S %^%l%$: %v");
    return made;
  }();
  return instance;
}

}  // namespace

void log_line(LogLevel level, std::string_view message) {
  constexpr std::array kLevels{spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  logger().log(kLevels.at(static_cast<size_t>(level)), printable(message));
}

}  // namespace sfi
