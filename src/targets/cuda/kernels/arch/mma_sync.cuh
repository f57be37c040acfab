// The warp-level tensor core path: cp.async, ldmatrix and mma.sync. On sm_75 the copies are plain
// loads and stores, and each product is made of that architecture's smaller ones.
#pragma once

#include <common/memory.cuh>

#if __CUDA_ARCH__ >= 800

// For a loop of copies. Only plain loads need unrolling to be in flight together.
#define UNROLL_COPIES NO_UNROLL

// Starts a copy of 16 bytes to shared memory. Unless the source `exists`, it writes zeros.
DEVICE void cp_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// The same for memory that is read in order. L2 fetches the whole 256 bytes around the source.
DEVICE void cp_async_streamed(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(exists ? 16 : 0)
               : "memory");
}

// The same where the rest of the source's 128-byte line will soon be wanted.
DEVICE void cp_async_whole_lines(void* to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred ignores; setp.eq.u32 ignores, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignores; }" ::"r"(shared_address(to)),
      "l"(from), "r"(u32(exists))
      : "memory");
}

// Makes a group of this thread's copies since the last group. It may be empty.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than this thread's latest PENDING groups are on their way.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

#define UNROLL_COPIES _Pragma("unroll 4")

DEVICE void cp_async(void* to, const void* from, bool exists) {
  using Chunk = Vector<u32, 4>;
  *static_cast<Chunk*>(to) = load(static_cast<const Chunk*>(from), 0, exists);
}
DEVICE void cp_async_streamed(void* to, const void* from, bool exists) {
  cp_async(to, from, exists);
}
DEVICE void cp_async_whole_lines(void* to, const void* from, bool exists) {
  cp_async(to, from, exists);
}
DEVICE void cp_async_commit() {}
template <int PENDING>
DEVICE void cp_async_wait() {}
DEVICE void cp_async_wait_all() {}

#endif

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 name the rows of matrix i, and
// lane l receives word l % 4 of its row l / 4.
DEVICE void ldmatrix(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void ldmatrix_transposed(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

#define MMA_SYNC(form, sum)                                                                       \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// D += A B, with M = 16, N = 8, and 32 bytes of K. A float is truncated to TF32. Bfloat16 and TF32
// need sm_80, and FP8 needs sm_89.
template <class Element>
DEVICE void mma_sync(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<Element, half>) {
#if __CUDA_ARCH__ >= 800
    MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
    EACH(i, 2) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i == 0 ? b0 : b1));
    }
#endif
  } else if constexpr (is_same<Element, bfloat>) {
    MMA_SYNC("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (is_same<Element, e4m3fn>) {
    MMA_SYNC("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else {
    MMA_SYNC("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  }
}

#if __CUDA_ARCH__ >= 800
#define MMA_SYNC_OF_BYTES(type) MMA_SYNC("m16n8k32.row.col.s32." type ".s8.s32", "+r")
#else
#define MMA_SYNC_OF_BYTES(type)                                                              \
  EACH(i, 4)                                                                                 \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])                                           \
      : "r"(a[i]), "r"(i < 2 ? b0 : b1))
#endif

// The same for an A of i8 or u8, and a B of i8.
template <class Element>
DEVICE void mma_sync(i32* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<Element, i8>) {
    MMA_SYNC_OF_BYTES("s8");
  } else {
    MMA_SYNC_OF_BYTES("u8");
  }
}

#undef MMA_SYNC_OF_BYTES
#undef MMA_SYNC
