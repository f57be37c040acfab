// The warp-level tensor core path, from sm_80 on: cp.async, ldmatrix and mma.sync.
#pragma once

#include <common/memory.cuh>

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

// Makes a group of this thread's copies since the last group. It may be empty.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than this thread's latest PENDING groups are on their way.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

#define MMA_SYNC(form)                                                       \
  asm("mma.sync.aligned." form                                               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// D += A B, with M = 16, N = 8, and 32 bytes of K. A float is truncated to TF32.
template <class Element>
DEVICE void mma_sync(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<Element, half>) {
    MMA_SYNC("m16n8k16.row.col.f32.f16.f16");
  } else if constexpr (is_same<Element, bfloat>) {
    MMA_SYNC("m16n8k16.row.col.f32.bf16.bf16");
  } else {
    MMA_SYNC("m16n8k8.row.col.f32.tf32.tf32");
  }
}

#undef MMA_SYNC
