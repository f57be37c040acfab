#include "targets/cuda/runtime/memory.h"

#include <bit>

#include "plan/binding.h"
#include "support/error.h"

namespace kiln::cuda {
namespace {

/// `allocation`, which calls `at_end` before it is freed.
Allocation watched(const Allocation& allocation, const std::function<void()>& at_end) {
  return {allocation.address, allocation.bytes,
          std::shared_ptr<void>(nullptr, [at_end, owner = allocation.owner](void*) { at_end(); })};
}

}  // namespace

Budget::Budget(std::shared_ptr<Device> device, std::optional<int64_t> limit)
    : device_(std::move(device)), limit_(limit), account_(std::make_shared<Account>()) {}

Allocation Budget::allocate(int64_t bytes) {
  bytes = std::max(bytes, plan::kAlignment);
  const std::scoped_lock lock(account_->mutex);
  if (limit_ && bytes > *limit_ - account_->used) {
    fail("the program needs {} bytes on the GPU beside the {} that it holds, and its limit is {}",
         bytes, account_->used, *limit_);
  }
  const Allocation allocation = device_->allocate(bytes);
  account_->peak = std::max(account_->peak, account_->used += bytes);
  return watched(allocation, [account = account_, bytes] {
    const std::scoped_lock freeing(account->mutex);
    account->used -= bytes;
  });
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
  const Allocation block = spare ? spare.mapped() : allocate_(size);
  return watched(block, [shelves = shelves_, block] {
    const std::scoped_lock returning(shelves->mutex);
    shelves->by_size.emplace(block.bytes, block);
  });
}

}  // namespace kiln::cuda
