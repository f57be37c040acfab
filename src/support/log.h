#pragma once

#include <fmt/core.h>

#include <functional>
#include <string_view>

namespace kiln {

enum class LogLevel { Error, Warning, Info, Debug };

using LogSink = std::function<void(LogLevel, std::string_view)>;

/// The engine prints nothing itself; messages go to this sink, from any thread that has called it.
void set_log_sink(LogSink sink);

void log_text(LogLevel level, std::string_view message);

/// While it lives, the messages of this thread go to another sink.
class LogDiversion {
 public:
  explicit LogDiversion(const LogSink& sink);
  ~LogDiversion();
  LogDiversion(const LogDiversion&) = delete;
  LogDiversion& operator=(const LogDiversion&) = delete;

 private:
  const LogSink* outer_;
};

template <class... Args>
void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  log_text(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kiln
