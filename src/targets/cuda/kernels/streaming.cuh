// The parts of sm_90 that the kernels for few rows are built from, beside those of sm_80.
#pragma once

#include <ampere.cuh>

// Starts to copy 16 or 4 bytes to shared memory, or to write zeros there. What lies beside them
// comes as far as L2.
template <class T>
DEVICE void stream_in(T& to, const void* from, bool exists) {
  if constexpr (sizeof(T) == 16) {
    asm volatile(
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(&to)),
        "l"(from), "r"(exists ? 16 : 0)
        : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&to)),
                 "l"(from), "r"(exists ? 4 : 0)
                 : "memory");
  }
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int NEWEST>
DEVICE void await_copy_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
}

DEVICE void fetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// A barrier that warps may reach in different places.
template <int THREADS>
DEVICE void meet() {
  asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// word & MASK | BITS, which the compiler would make two instructions.
template <u32 MASK, u32 BITS>
DEVICE u32 mask_and_set(u32 word) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(MASK), "n"(BITS));
  return word;
}

// a b + c, on pairs of 16-bit floats.
template <class Element>
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (is_same<Element, half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Nibble i of `picks` says which byte of `low`, and then of `high`, is byte i of the result.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(picks));
  return low;
}

// All blocks of the cluster have started, and see what the others have written.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T>
DEVICE T& of_block(u32 rank, T& own) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
  return *other;
}
