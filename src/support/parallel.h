#pragma once

#include <cstdint>
#include <functional>

#include "support/progress.h"

namespace kiln {

/// The caller, and as many of the process's one pool of threads as no other team has. Those stay
/// awake between the team's jobs, and sleep shortly after it ends.
class Team {
 public:
  static constexpr int kMostThreads = 1024;

  explicit Team(int threads) : threads_(threads) {}
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  /// The most that it may have.
  int threads() const { return threads_; }

  /// Calls `body(task)` for each task of [0, count). Rethrows the first exception once all have
  /// stopped. The caller's Watchdog can end it between two tasks.
  template <class Body>
  void run(int64_t count, const Body& body) {
    if (count > 1 && threads_ > 1) return share(count, std::cref(body));
    for (int64_t task = 0; task < count; ++task) {
      check_deadline_if_due();
      body(task);
    }
  }

 private:
  struct Job;
  struct Worker;

  void share(int64_t count, const std::function<void(int64_t)>& body);

  int threads_, helpers_ = 0;
  Worker* first_helper_ = nullptr;
};

/// Calls `body(first, last)` for pieces of [0, count), each of at most `grain` items, on all the
/// cores that this process may use. The caller logs their messages afterwards, since a sink may
/// need a lock that it holds, as ONNX Runtime holds Python's.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace kiln
