// The Tensor Memory Accelerator (TMA), from sm_90 on. One thread asks for a box of a tensor, and
// its bytes are counted on an mbarrier as they land. What lies outside the tensor arrives as zeros,
// and is counted too.
#pragma once

#include <arch/mbarrier.cuh>

// A CUtensorMap, which the host encodes.
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// Where a box starts, in elements, from the contiguous axis outward.
struct BoxOrigin {
  int column, row, inner = 0, outer = 0;
};

// With CTAS above 1 this is a TMA multicast: the box is read from L2 once, and lands at the same
// place in each of the cluster's first CTAS, on each one's own mbarrier.
template <int CTAS = 1>
DEVICE void tma_load(void* to, Mbarrier& full, const TensorMap& map, BoxOrigin at) {
#define COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS                                                                                 \
  "r"(shared_address(to)), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), \
      "r"(shared_address(&full))
  if constexpr (CTAS == 1) {
    asm volatile(COPY " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::OPERANDS : "memory");
  } else {
    constexpr u16 CTA_MASK = (1 << CTAS) - 1;
    asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::OPERANDS,
                 "h"(CTA_MASK)
                 : "memory");
  }
#undef OPERANDS
#undef COPY
}

// For im2col mode: the first channel of a window's first pixel, which may lie in the padding.
struct WindowOrigin {
  int channel, x, y, z, image;
};

// How far a tap lies from its window's origin.
struct TapOffset {
  u16 x, y, z;
};

// TMA's im2col mode, on an image of one to three axes. Row i of the box is the pixel at `tap` in
// the ith window from `first` on.
template <int AXES>
DEVICE void tma_load_im2col(void* to, Mbarrier& full, const TensorMap& map, WindowOrigin first,
                            TapOffset tap) {
#define COPY(rank, coordinates, offsets)                                                        \
  asm volatile("cp.async.bulk.tensor." rank                                                     \
               ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"                    \
               " [%0], [%1, {%2, " coordinates ", %6}], [%7], {" offsets                        \
               "};" ::"r"(shared_address(to)),                                                  \
               "l"(&map), "r"(first.channel), "r"(first.x), "r"(first.y), "r"(first.z),         \
               "r"(first.image), "r"(shared_address(&full)), "h"(tap.x), "h"(tap.y), "h"(tap.z) \
               : "memory")
  if constexpr (AXES == 1) COPY("3d", "%3", "%8");
  if constexpr (AXES == 2) COPY("4d", "%3, %4", "%8, %9");
  if constexpr (AXES == 3) COPY("5d", "%3, %4, %5", "%8, %9, %10");
#undef COPY
}

// Loads a box of a matrix of words that is read only once, so its lines are the first to leave L2.
template <int ROWS, int WORDS>
DEVICE void tma_load_evict_first(u32 (&to)[ROWS][WORDS], Mbarrier& full, const TensorMap& map,
                                 u32 word, u32 row) {
  full.expect_bytes(sizeof(to));
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "  cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "  [%0], [%1, {%2, %3, %4, %4}], [%5], policy; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(word), "r"(row), "r"(0), "r"(shared_address(&full))
      : "memory");
}

// What lies outside the tensor is dropped.
DEVICE void tma_store(const TensorMap& map, BoxOrigin at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), "r"(shared_address(from))
      : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the sources of this warp's stores may be overwritten.
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Both must be multiples of 16.
DEVICE void bulk_prefetch_l2(const void* start, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}
