#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>

#include "generate/token.h"
#include "support/descriptor.h"
#include "support/log.h"

namespace kiln::generate {

/// What the engine's thread has for one caller. Any thread may use it.
class Outbox {
 public:
  void send(std::vector<Token> tokens);
  /// The caller's thread logs it, as a sink may need a lock that the engine must not wait for.
  void send_message(LogLevel level, std::string_view text);
  void send_error(std::exception_ptr error);

  /// The tokens that have come. If there are none, it throws any error, and otherwise `waits` for
  /// some or for the closing. A Watchdog can end that wait.
  std::vector<Token> take(bool waits);

  /// Nobody wants more.
  void close();
  bool is_closed() const { return is_closed_; }

  /// A file descriptor that is readable while take() would not wait, for an event loop.
  int descriptor();

  /// The tokens of prompts whose keys and values were there already.
  std::atomic<int64_t> reused_tokens = 0;

 private:
  bool has_news() const { return !tokens_.empty() || error_ || is_closed_; }
  void signal();

  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Token> tokens_;
  std::vector<std::pair<LogLevel, std::string>> messages_;
  std::exception_ptr error_;
  std::atomic<bool> is_closed_ = false;
  std::optional<Descriptor> event_;
};

}  // namespace kiln::generate
