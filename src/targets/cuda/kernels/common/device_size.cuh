// Sizes that an earlier kernel of the same run has computed, so that the host need not know them.
#pragma once

#include <common/memory.cuh>

struct DeviceSize {
  const i64* value;

  // The previous kernel must have ended.
  DEVICE i64 get() const { return *value; }

  // For a whole warp, before await_previous_kernel(). A kernel starts only once the one before the
  // previous has ended, and the plan puts a launch between a size's writer and any reader.
  DEVICE int get_early() const {
    return warp_uniform(int(*static_cast<const volatile i64*>(value)));
  }
};

// A grid-stride loop over `count()` blocks, in serpentine order.
template <class Count, class Body>
DEVICE void for_each_block(const Count& count, bool backwards, const Body& body) {
  await_previous_kernel();
  const u32 blocks = count();
  NO_UNROLL for (u32 i = block_index(); i < blocks; i += block_count()) {
    body(backwards ? blocks - 1 - i : i);
  }
}
