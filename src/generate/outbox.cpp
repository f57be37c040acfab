#include "generate/outbox.h"

#include <sys/eventfd.h>

#include <utility>

#include "support/error.h"
#include "support/progress.h"

namespace kiln::generate {

void Outbox::signal() {
  news_.notify_all();
  if (event_) eventfd_write(event_->number(), 1);
}

void Outbox::send(std::vector<Token> tokens) {
  const std::scoped_lock lock(mutex_);
  std::ranges::move(tokens, std::back_inserter(tokens_));
  signal();
}

void Outbox::send_message(LogLevel level, std::string_view text) {
  const std::scoped_lock lock(mutex_);
  messages_.emplace_back(level, text);
}

void Outbox::send_error(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  error_ = std::move(error);
  signal();
}

void Outbox::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  signal();
}

std::vector<Token> Outbox::take(bool waits) {
  constexpr std::chrono::milliseconds kBetweenChecks{20};
  std::unique_lock lock(mutex_);
  while (waits && !news_.wait_for(lock, kBetweenChecks, [&] { return has_news(); })) {
    lock.unlock();
    check_deadline();
    lock.lock();
  }
  std::vector<Token> tokens = std::exchange(tokens_, {});
  const auto messages = std::exchange(messages_, {});
  const std::exception_ptr error = error_;
  if (eventfd_t count = 0; event_ && !has_news()) eventfd_read(event_->number(), &count);
  lock.unlock();
  for (const auto& [level, text] : messages) log_text(level, text);
  if (tokens.empty() && error) std::rethrow_exception(error);
  return tokens;
}

int Outbox::descriptor() {
  const std::scoped_lock lock(mutex_);
  if (!event_) {
    const int number = eventfd(has_news() ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (number < 0) fail("cannot make a descriptor to wait on: {}", last_error());
    event_.emplace(number);
  }
  return event_->number();
}

}  // namespace kiln::generate
