// The parts of sm_80 that handwritten kernels are built from: cp.async, ldmatrix and mma.sync.
#pragma once

#include <prelude.cuh>

template <class T>
DEVICE T& dynamic_shared() {
  extern __shared__ __attribute__((aligned(128))) uint4 aligned_chunks[];
  return *reinterpret_cast<T*>(aligned_chunks);
}

// Starts to copy 16 bytes to shared memory, or to write zeros there.
DEVICE void copy_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lanes 8i to 8i + 7 name the 16-byte rows of matrix i. Lane l gets word l % 4 of its row l / 4.
DEVICE void load_matrices(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, after transposing each as 8 by 8 elements of 16 bits.
DEVICE void load_transposed(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

#define MMA(form)                                                            \
  asm("mma.sync.aligned." form                                               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16, 8] += a b, summed over 32 bytes. Of a float, the low 13 bits are ignored.
template <class Element>
DEVICE void mma_sync(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<Element, half>) {
    MMA("m16n8k16.row.col.f32.f16.f16");
  } else if constexpr (is_same<Element, bfloat>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else {
    MMA("m16n8k8.row.col.f32.tf32.tf32");
  }
}
