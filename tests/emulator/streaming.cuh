// The host's stand-in for the kernels' streaming.cuh.
#pragma once

#include <ahead.h>
#include <tensor_map.h>

#include <ampere.cuh>

inline void publish_barriers() {}
inline bool elect() { return thread_index() % 32 == 0; }

// Every lane counts as an arrival.
template <int SLOTS, bool BY_LANE = false>
struct Ring {
  u32 producers, consumers, full[SLOTS], empty[SLOTS];

  void init(u32 producer_warps, u32 consumer_warps) {
    *this = {32 * producer_warps, 32 * consumer_warps};
  }
  void acquire(u32 n) const {
    while (empty[n % SLOTS] < n / SLOTS * consumers) await_other_warps();
  }
  void submit(u32 n) { ++full[n % SLOTS]; }
  void wait(u32 n) const {
    while (full[n % SLOTS] < (n / SLOTS + 1) * producers) await_other_warps();
  }
  void release(u32 n) { ++empty[n % SLOTS]; }
};

template <int ROWS, int WORDS>
void stream_in(u32 (&to)[ROWS][WORDS], u32&, const TensorMap& map, u32 word, u32 row) {
  if (u64(to) % 128 != 0 || word % 4 != 0) __builtin_trap();
  for (u32 r = 0; r < ROWS; ++r) {
    const auto* from = reinterpret_cast<const u32*>(map.base + (row + r) * map.strides[0]);
    for (u32 w = 0; w < WORDS; ++w)
      to[r][w] = load(from, word + w, word + w < map.extents[0] && row + r < map.extents[1]);
  }
}

inline void finish_reading() {}
inline void fetch_line_to_l2(const void*) {}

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
