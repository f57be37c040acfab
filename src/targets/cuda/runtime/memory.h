#pragma once

#include <mutex>

#include "targets/cuda/runtime/device.h"

namespace kiln::cuda {

/// Counts the device memory of one program, and holds it to a limit. Threads may share it.
class Budget {
 public:
  Budget(std::shared_ptr<Device> device, std::optional<int64_t> limit);

  Allocation allocate(int64_t bytes);
  int64_t peak_bytes() const;

 private:
  /// Shared with the allocations, which may outlive the program.
  struct Account {
    std::mutex mutex;
    int64_t used = 0, peak = 0;
  };

  std::shared_ptr<Device> device_;
  std::optional<int64_t> limit_;
  std::shared_ptr<Account> account_;
};

/// Blocks that come back when they are dropped. All work on them must be in one order, as it is on
/// one stream.
class Recycler {
 public:
  explicit Recycler(Allocator allocate);

  Allocation take(int64_t bytes);

 private:
  struct Shelves {
    std::mutex mutex;
    std::multimap<int64_t, Allocation> by_size;
  };

  Allocator allocate_;
  std::shared_ptr<Shelves> shelves_;
};

}  // namespace kiln::cuda
