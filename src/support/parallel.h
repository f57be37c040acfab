#pragma once

#include <cstdint>
#include <functional>

namespace kiln {

/// Calls `body(first, last)` for pieces of [0, count), each of at most `grain` items, on all the
/// cores that this process may use. Rethrows the first exception once all threads have stopped.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace kiln
