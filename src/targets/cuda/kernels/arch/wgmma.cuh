// Warpgroup MMA (wgmma), and the rest of what warp-specialised kernels need. Only sm_90a has it.
#pragma once

#include <arch/swizzle.cuh>
#include <common/reduce.cuh>

// The shuffle proves the value uniform, so that what follows from it stays in uniform registers.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

// setmaxnreg. A warpgroup can only take registers that another of its CTA has given up.
template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Named barrier 0 is __syncthreads()'s, so warpgroup g has number 1 + g.
DEVICE void warpgroup_barrier(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
}

// A shared memory matrix descriptor. It has three fields in units of 16 bytes: the start at bit 0,
// the distance between panels at bit 16, and that between groups of 8 rows at bit 32.
DEVICE u64 descriptor(const void* base, u32 offset, u32 panel_bytes) {
  constexpr u64 SWIZZLE_128_BYTES = u64(1) << 62;
  constexpr u64 EIGHT_ROWS = u64(8 * 128 / 16) << 32;
  constexpr u32 CTA_WINDOW = 1 << 18;  // In a cluster, the higher bits of an address name its CTA.
  const u32 low = shared_address(base) % CTA_WINDOW / 16 + offset / 16 + (panel_bytes / 16 << 16);
  return SWIZZLE_128_BYTES | EIGHT_ROWS | low;
}

// For a tile whose rows run along K: the 32 bytes of K that instruction number `step` takes.
template <int ROWS, int PANELS>
DEVICE u64 k_major_descriptor(const Swizzled<ROWS, PANELS>& m, int first_row, int step) {
  return descriptor(m.panel[0][first_row], step / 4 * ROWS * 128 + step % 4 * 32, 0);
}

// For a tile whose rows run along N: the 16 rows that instruction number `step` takes.
template <int ROWS, int PANELS>
DEVICE u64 n_major_descriptor(const Swizzled<ROWS, PANELS>& m, int step, int first_panel = 0) {
  return descriptor(m.panel[first_panel], step * 16 * 128, ROWS * 128);
}

// clang-format off
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D32(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12), D4(i + 16), D4(i + 20), D4(i + 24), D4(i + 28)
#define LIST16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LIST32 LIST16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST64 LIST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OF_ELEMENT(shape, operands, ...)                                                               \
  if constexpr (is_same<Element, half>)                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  else                                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__)

// D = A B, or with ADD, D += A B, with both operands K-major in shared memory. In warp w of the
// warpgroup, d[i] is in row
// 16 * w + lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <class Element, int ADD, int N>
DEVICE void wgmma_ss(float (&d)[N], u64 a, u64 b) {
  if constexpr (N == 32) {
    OF_ELEMENT("m64n64k16", "{" LIST32 "}, %32, %33, %34, 1, 1, 0, 0;", D32(0) : "l"(a), "l"(b), "n"(ADD));
  } else {
    OF_ELEMENT("m64n128k16", "{" LIST64 "}, %64, %65, %66, 1, 1, 0, 0;", D32(0), D32(32) : "l"(a), "l"(b), "n"(ADD));
  }
}

// The same with A in registers, laid out as packed accumulators are. A float is truncated to TF32.
template <class Element, int ADD, bool B_IS_K_MAJOR, int N>
DEVICE void wgmma_rs(float (&d)[N], const u32* a, u64 b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD), "n"(int(!B_IS_K_MAJOR))
  if constexpr (is_same<Element, float>) {
    static_assert(N == 64 && B_IS_K_MAJOR);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32 "
                 "{" LIST64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1;" : D32(0), D32(32) : OPERANDS);
  } else if constexpr (N == 16) {
    OF_ELEMENT("m64n32k16", "{" LIST16 "}, {%16,%17,%18,%19}, %20, %21, 1, 1, %22;", D4(0), D4(4), D4(8), D4(12) : OPERANDS);
  } else if constexpr (N == 32) {
    OF_ELEMENT("m64n64k16", "{" LIST32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;", D32(0) : OPERANDS);
  } else {
    OF_ELEMENT("m64n128k16", "{" LIST64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;", D32(0), D32(32) : OPERANDS);
  }
}
#undef OPERANDS
#undef OF_ELEMENT
#undef LIST64
#undef LIST32
#undef LIST16
#undef D32
#undef D4
// clang-format on

// Orders ordinary writes of accumulators and fragments before the wgmma that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The three instructions above name no registers, so the compiler would move arithmetic on the
// accumulators across them. This stops it.
DEVICE void fence_registers(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void fence_registers(i32& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void fence_registers(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int N>
DEVICE void fence_registers(T (&x)[N]) {
  EACH(i, N) fence_registers(x[i]);
}
