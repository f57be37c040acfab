// The host's stand-in for arch/wgmma.cuh, as far as gemm/multistage.cuh needs it. With A in
// registers, each warp's part of a wgmma is a row of mma.sync.
#pragma once

#include <arch/mma_sync.cuh>
#include <arch/tma.cuh>

template <int ROWS, int PANELS>
struct Swizzled {
  u32 panel[PANELS][ROWS][8][4];
};

template <class T>
T* swizzled_shared(int offset) {
  return dynamic_shared<T>(offset);
}

struct Descriptor {
  const u32 (*rows)[8][4];
  int chunk;
};

template <int ROWS, int PANELS>
Descriptor k_major_descriptor(const Swizzled<ROWS, PANELS>& m, int first_row, int step) {
  return {m.panel[step / 4] + first_row, step % 4 * 2};
}

template <class Element, int ADD, bool B_IS_K_MAJOR, int N>
void wgmma_rs(float (&d)[N], const u32* a, Descriptor b) {
  static_assert(ADD == 1 && B_IS_K_MAJOR);
  const u32 quad = thread_index() % 32 / 4;
  const u32 lane = thread_index() % 4;
  EACH(m, N / 4) {
    const auto& row = b.rows[8 * m + quad];
    mma_sync<Element>(d + 4 * m, {a[0], a[1], a[2], a[3]}, row[b.chunk ^ quad][lane],
                      row[(b.chunk + 1) ^ quad][lane]);
  }
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING = 0>
void wgmma_wait() {}
template <class T>
void fence_registers(T& /*x*/) {}
