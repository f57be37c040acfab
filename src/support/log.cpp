#include "support/log.h"

namespace kiln {
namespace {

auto& current_sink() {
  static std::function<void(LogLevel, std::string_view)> sink;
  return sink;
}

}  // namespace

void set_log_sink(std::function<void(LogLevel, std::string_view)> sink) {
  current_sink() = std::move(sink);
}

void log_text(LogLevel level, std::string_view message) {
  if (current_sink()) current_sink()(level, message);
}

}  // namespace kiln
