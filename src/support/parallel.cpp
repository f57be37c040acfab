#include "support/parallel.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cmath>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "support/arithmetic.h"
#include "support/log.h"
#include "support/machine.h"
#include "support/stopwatch.h"

namespace kiln {
namespace {

/// About what it costs to put a thread to sleep and wake it again.
constexpr double kWakingSeconds = 5e-5;

/// Waking a thread takes longer than many a job, so a short wait is spent awake.
template <class Condition>
void spin_while(const Condition& holds, double most_seconds = 1e-3) {
  for (const Stopwatch waiting; holds() && waiting.seconds() < most_seconds;) {
    if (waiting.seconds() > kWakingSeconds) std::this_thread::yield();
  }
}

}  // namespace

/// Each member has a run of the tasks, and takes those of the others only when its own are done.
/// From one job to the next it then meets the same part of an image, which is still in its cache.
struct Team::Job {
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
    Share* neighbour = this;
  };

  const std::function<void(int64_t)>& body;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;

  void drain(Share& own) {
    try {
      Share* share = &own;
      do {
        for (int64_t task = 0; !has_failed && (task = share->next++) < share->end;) {
          check_deadline_if_due();
          body(task);
        }
      } while ((share = share->neighbour) != &own);
    } catch (...) {
      note_failure();
    }
  }

  void note_failure() {
    if (!has_failed.exchange(true)) failure = std::current_exception();
  }
};

struct alignas(64) Team::Worker {
  enum State : int { Idle, Offered, Working };

  std::atomic<int> state = Idle;
  std::atomic<bool> is_hired = false;
  // These belong to the team that has acquired it.
  bool has_thread = false;
  Job* job = nullptr;
  Worker* next_helper = nullptr;
  Job::Share share;

  /// It has no destructor, as its threads never end.
  static std::array<Worker, kMostThreads>& pool() {
    static std::array<Worker, kMostThreads> workers;
    // A forked child has none of the threads.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
      for (Worker& worker : workers) std::construct_at(&worker);
    });
    return workers;
  }

  /// Fails if another team has it, or if the system has no thread to give.
  bool acquire() {
    if (is_hired || is_hired.exchange(true)) return false;
    if (!has_thread) {
      const auto start = [](void* self) -> void* { static_cast<Worker*>(self)->serve(); };
      pthread_t thread;
      has_thread = pthread_create(&thread, nullptr, start, this) == 0;
      if (has_thread) pthread_detach(thread);
    }
    return has_thread || (is_hired = false);
  }

  [[noreturn]] void serve() {
    // A long task gives up when another has failed.
    const Deadline deadline{.is_cancelled = [this] { return job->has_failed.load(); }};
    const Watchdog watchdog(deadline);
    for (;;) {
      spin_while([&] { return state == Idle && is_hired; });
      // Each iteration of a Loop has a team of its own, so the next may be about to start.
      spin_while([&] { return state == Idle; }, kWakingSeconds);
      state.wait(Idle);
      if (int offered = Offered; !state.compare_exchange_strong(offered, Working)) continue;
      job->drain(share);
      state = Idle;
      state.notify_all();
    }
  }

  void offer(Job& next) {
    job = &next;
    state = Offered;
    state.notify_all();
  }

  /// One that has not even woken is not waited for.
  void withdraw() {
    if (int offered = Offered; state.compare_exchange_strong(offered, Idle)) return;
    spin_while([&] { return state == Working; });
    // Only the caller hears of a deadline, and passes it on by failing the job.
    try {
      if (state == Working && std::isfinite(seconds_between_checks()))
        wait_interruptibly([&] { return state != Working || job->has_failed; });
    } catch (...) {
      job->note_failure();
    }
    state.wait(Working);
  }
};

Team::~Team() {
  while (first_helper_) std::exchange(first_helper_, first_helper_->next_helper)->is_hired = false;
}

void Team::share(int64_t count, const std::function<void(int64_t)>& body) {
  const int64_t wanted = std::min<int64_t>(threads_, count) - 1;
  // Concurrent callers compete for the same workers, so that together they do not crowd the cores.
  static const int cores = usable_cores();
  const int candidates = std::min(std::max(threads_, cores), kMostThreads) - 1;
  for (int i = 0; i < candidates && helpers_ < wanted; ++i) {
    Worker& worker = Worker::pool()[i];
    if (worker.acquire()) {
      worker.next_helper = std::exchange(first_helper_, &worker);
      ++helpers_;
    }
  }
  Job job{body};
  Job::Share own;
  const auto start_of = [&, members = helpers_ + 1](int member) {
    return count / members * member + std::min<int64_t>(member, count % members);
  };
  own.end = start_of(1);
  int member = 1;
  for (Worker* helper = first_helper_; helper; helper = helper->next_helper, ++member) {
    helper->share.next = start_of(member);
    helper->share.end = start_of(member + 1);
    helper->share.neighbour = std::exchange(own.neighbour, &helper->share);
  }
  for (Worker* helper = first_helper_; helper; helper = helper->next_helper) helper->offer(job);
  job.drain(own);
  for (Worker* helper = first_helper_; helper; helper = helper->next_helper) helper->withdraw();
  if (job.failure) std::rethrow_exception(job.failure);
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  grain = std::max<int64_t>(grain, 1);
  std::mutex mutex;
  std::vector<std::pair<LogLevel, std::string>> messages;
  const LogSink keep = [&](LogLevel level, std::string_view message) {
    const std::scoped_lock lock(mutex);
    messages.emplace_back(level, message);
  };
  std::exception_ptr failure;
  try {
    Team(count > grain ? usable_cores() : 1).run(ceil_div(count, grain), [&](int64_t piece) {
      const LogDiversion diversion(keep);
      body(piece * grain, std::min((piece + 1) * grain, count));
    });
  } catch (...) {
    failure = std::current_exception();
  }
  for (const auto& [level, message] : messages) log_text(level, message);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln
