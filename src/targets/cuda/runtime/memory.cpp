#include "targets/cuda/runtime/memory.h"

#include <bit>

#include "plan/binding.h"
#include "support/error.h"

namespace kiln::cuda {
namespace {

/// Holds an allocation, and calls a function with it before it lets go. Making one can fail, and
/// giving it an allocation cannot.
struct Lease {
  explicit Lease(std::function<void(const Allocation&)> ending) : at_end(std::move(ending)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    try {
      if (held.bytes > 0) at_end(held);
    } catch (const std::exception&) {
      held = {};
    }
  }

  std::function<void(const Allocation&)> at_end;
  Allocation held;
};

}  // namespace

Budget::Budget(std::shared_ptr<Device> device, std::optional<int64_t> limit)
    : device_(std::move(device)), limit_(limit), account_(std::make_shared<Account>()) {}

Allocation Budget::allocate(int64_t bytes) {
  bytes = std::max(bytes, plan::kAlignment);
  const auto lease = std::make_shared<Lease>([account = account_](const Allocation& held) {
    const std::scoped_lock freeing(account->mutex);
    account->used -= held.bytes;
  });
  const std::scoped_lock lock(account_->mutex);
  if (limit_ && bytes > *limit_ - account_->used) {
    fail("the program needs {} bytes on the GPU beside the {} that it holds, and its limit is {}",
         bytes, account_->used, *limit_);
  }
  lease->held = device_->allocate(bytes);
  account_->peak = std::max(account_->peak, account_->used += bytes);
  return {lease->held.address, bytes, lease};
}

int64_t Budget::peak_bytes() const {
  const std::scoped_lock lock(account_->mutex);
  return account_->peak;
}

Recycler::Recycler(Allocator allocate)
    : allocate_(std::move(allocate)), shelves_(std::make_shared<Shelves>()) {}

Allocation Recycler::take(int64_t bytes) {
  // With few sizes, tensors that grow a little at a time leave few blocks behind.
  const auto size = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::clamp(bytes, plan::kAlignment, int64_t{1} << 62)));
  std::unique_lock lock(shelves_->mutex);
  const auto spare = shelves_->by_size.extract(size);
  lock.unlock();
  const auto lease = std::make_shared<Lease>([shelves = shelves_](const Allocation& held) {
    const std::scoped_lock returning(shelves->mutex);
    shelves->by_size.emplace(held.bytes, held);
  });
  lease->held = spare ? spare.mapped() : allocate_(size);
  return {lease->held.address, size, lease};
}

}  // namespace kiln::cuda
