// The host's stand-in for arch/wgmma.cuh, as far as the multistage and the grouped GEMM need it.
// Each warp's part of a wgmma is a row of mma.sync.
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

template <class Element, int ROWS>
void load_tile(Swizzled<ROWS, 1>& to, u32& /*full*/, const TensorMap& map, int column, int row,
               int inner) {
  if (!elect_one()) return;
  EACH(r, ROWS) {
    const char* from = map.base + (row + r) * map.strides[0] + inner * map.strides[1];
    EACH(chunk, 8) {
      const int first = column + chunk * 16 / sizeof(Element);
      cp_async(to.panel[0][r][chunk ^ r % 8], from + first * sizeof(Element),
               first < map.extents[0] && row + r < map.extents[1]);
    }
  }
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

inline int warp_index() { return thread_index() / 32; }

template <class Element, int ADD, int N>
void wgmma_ss(float (&d)[N], Descriptor a, Descriptor b) {
  const u32 quad = thread_index() % 32 / 4;
  u32 fragment[4];
  EACH(i, 4) {
    const auto& row = a.rows[warp_index() % 4 * 16 + i % 2 * 8 + quad];
    fragment[i] = row[(a.chunk + i / 2) ^ quad][thread_index() % 4];
  }
  wgmma_rs<Element, ADD, true>(d, fragment, b);
}

template <int COUNT>
void give_up_registers() {}
template <int COUNT>
void take_registers() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING = 0>
void wgmma_wait() {}
template <class T>
void fence_registers(T& /*x*/) {}
