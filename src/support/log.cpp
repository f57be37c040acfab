#include "support/log.h"

#include <memory>
#include <mutex>
#include <utility>

namespace kiln {
namespace {

std::mutex mutex;
std::shared_ptr<const LogSink> current_sink;
thread_local const LogSink* diverted_to = nullptr;

}  // namespace

void set_log_sink(LogSink sink) {
  auto other = sink ? std::make_shared<const LogSink>(std::move(sink)) : nullptr;
  const std::scoped_lock lock(mutex);
  current_sink.swap(other);
}

LogDiversion::LogDiversion(const LogSink& sink) : outer_(std::exchange(diverted_to, &sink)) {}
LogDiversion::~LogDiversion() { diverted_to = outer_; }

void log_text(LogLevel level, std::string_view message) {
  if (diverted_to) return (*diverted_to)(level, message);
  std::unique_lock lock(mutex);
  const std::shared_ptr<const LogSink> sink = current_sink;
  lock.unlock();
  if (sink) (*sink)(level, message);
}

}  // namespace kiln
