// The host's stand-in for the kernels' streaming.cuh.
#pragma once

#include <ampere.cuh>

template <class T>
void stream_in(T& to, const void* from, bool exists) {
  to = load(static_cast<const T*>(from), 0, exists);
}

inline void end_copy_group() {}

template <int NEWEST>
void await_copy_groups_but() {}

inline void fetch_to_l2(const void*) {}

template <int THREADS>
void meet() {
  block_barrier();
}

template <u32 MASK, u32 BITS>
u32 mask_and_set(u32 word) {
  return (word & MASK) | BITS;
}

template <class Element>
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto half_at = [&](int shift) {
    return float(Element{u16(a >> shift)}) * Element{u16(b >> shift)} + Element{u16(c >> shift)};
  };
  return Element::pack(half_at(0), half_at(16));
}

inline u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 word = 0;
  EACH(i, 4) word |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return word;
}

// Blocks run in turn, in the same shared memory. So they can send only to a cluster's last.
inline void meet_cluster() { block_barrier(); }

template <class T>
T& of_block(u32, T& own) {
  return own;
}
