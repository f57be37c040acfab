// The parts of sm_90 that only the kernels for few rows are built from.
#pragma once

#include <ampere.cuh>
#include <hopper.cuh>

// One thread asks for a box of `rows` by `words` of a matrix, which is then the first to leave L2.
// What lies outside arrives as zeros.
template <int ROWS, int WORDS>
DEVICE void stream_in(u32 (&to)[ROWS][WORDS], Barrier& full, const TensorMap& map, u32 word,
                      u32 row) {
  full.expect(sizeof(to));
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "  cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "  [%0], [%1, {%2, %3, %4, %4}], [%5], policy; }" ::"r"(shared_address(to)),
      "l"(&map), "r"(word), "r"(row), "r"(0), "r"(shared_address(&full))
      : "memory");
}

// A barrier's arrival can overtake a thread's loads from shared memory, and TMA then overwrite
// them.
DEVICE void finish_reading() { publish_stores(); }

DEVICE void fetch_line_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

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
