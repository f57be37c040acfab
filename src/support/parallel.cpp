#include "support/parallel.h"

#include <sched.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "support/arithmetic.h"

namespace kiln {
namespace {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  grain = std::max<int64_t>(grain, 1);
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (int64_t first = 0; (first = next.fetch_add(grain)) < count;) {
        body(first, std::min(first + grain, count));
      }
    } catch (...) {
      next = count;
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers(std::min<int64_t>(usable_cores(), ceil_div(count, grain)) -
                                      1);
    for (std::jthread& helper : helpers) helper = std::jthread(work);
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln
