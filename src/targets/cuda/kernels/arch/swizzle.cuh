// Tiles in shared memory with the 128-byte swizzle, which TMA writes and wgmma reads without bank
// conflicts.
#pragma once

#include <arch/mma_sync.cuh>
#include <arch/tma.cuh>

// A tile is made of panels, whose rows have 128 bytes. The 16-byte chunk c of row r sits at
// c ^ (r % 8). The hardware takes r % 8 from address bits 7 to 9, which is why it is so aligned.
template <int ROWS, int PANELS>
struct alignas(1024) Swizzled {
  uint4 panel[PANELS][ROWS][8];
};

// As dynamic_shared(), for a kernel that keeps such tiles there.
template <class T>
DEVICE T* swizzled_shared(int offset) {
  extern __shared__ __attribute__((aligned(1024))) char swizzled_bytes[];
  return reinterpret_cast<T*>(swizzled_bytes + offset);
}

// One lane of the warp loads a whole tile, in boxes of one panel's width and up to 64 rows.
template <class Element, int ROWS, int PANELS>
DEVICE void load_tile(Swizzled<ROWS, PANELS>& to, Mbarrier& full, const TensorMap& map, int column,
                      int row, int inner = 0, int outer = 0) {
  if (!elect_one()) return;
  full.expect_bytes(sizeof(to));
  EACH(p, PANELS) {
    EACH(box, (ROWS + 63) / 64) {
      tma_load(to.panel[p][64 * box], full, map,
               {column + p * int(128 / sizeof(Element)), row + 64 * box, inner, outer});
    }
  }
}

// Stores a tile of 16-bit elements that this warp has written, with a box for each panel.
template <int ROWS, int PANELS>
DEVICE void store_tile(const Swizzled<ROWS, PANELS>& from, const TensorMap& map, int column,
                       int row, int inner, int outer) {
  fence_async_proxy();
  __syncwarp();
  if (elect_one()) {
    EACH(p, PANELS) tma_store(map, {column + 64 * p, row, inner, outer}, from.panel[p]);
    tma_store_commit();
  }
  // Without this, ptxas takes the caller's loop for divergent and avoids uniform registers.
  __syncwarp();
}

// Stores 16 x 16 packed accumulators. Lane l names row l % 16, from column l / 16 * 8 on.
DEVICE void stmatrix(void* to, const u32 (&a)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
      : "memory");
}

// Writes 16 columns of a warp's 16 rows, from column 16 * step on.
template <int PANELS>
DEVICE void write_fragment(Swizzled<16, PANELS>& to, int step, const u32 (&a)[4]) {
  const int lane = threadIdx.x % 32;
  stmatrix(&to.panel[step / 4][lane % 16][((2 * step + lane / 16) ^ lane) % 8], a);
}

// Reads such a fragment of the 16 rows from `first_row` on, as the A operand of wgmma_rs().
template <int ROWS, int PANELS>
DEVICE void read_fragment(u32 (&a)[4], const Swizzled<ROWS, PANELS>& from, int first_row,
                          int step) {
  const int lane = threadIdx.x % 32;
  ldmatrix(a, &from.panel[step / 4][first_row + lane % 16][((2 * step + lane / 16) ^ lane) % 8]);
}
