// Weights that lie column by column, in 16 bits or as an op::Unpack has them.
//
// The file that includes this one defines:
//   Element, COLUMNS, DEPTH
//   BITS, BLOCK        A weight's, and how many share a scale.
//   PITCH, SCALES_AT   In bytes: from one column to the next, and to its scales.
#pragma once

#include <streaming.cuh>

using Bytes16 = Vector<u32, 4>;

constexpr bool IS_PACKED = BITS < 16;
constexpr int TERMS = 128 / BITS;  // In 16 bytes.

// Pair I of the levels in a word, each plus a power of two, whose fraction they become.
template <int I>
DEVICE u32 raised_nibbles(u32 word) {
  if (is_same<Element, bfloat>) return mask_and_set<0x000f000f, 0x43004300>(word >> 4 * I);
  if (I % 2 == 1) return mask_and_set<0x00f000f0, 0x54005400>(word >> I / 2 * 8);
  return mask_and_set<0x000f000f, 0x64006400>(word >> 4 * I);
}

DEVICE float raised_byte(u32 word, int i) {
  return bit_cast<float>(pick_bytes(word, 0x4b000000, 0x7440 + i));
}

// TERMS neighbouring weights of a column.
struct Run {
  Bytes16 words;
  u32 scale_and_zero;

  // The eight from 8 i on, in pairs.
  DEVICE Bytes16 eight(int i) const {
    const auto scale = bit_cast<float>(scale_and_zero & ~0xffU);
    if constexpr (BITS == 4) {
      return {
          {nibbles<0>(i, scale), nibbles<1>(i, scale), nibbles<2>(i, scale), nibbles<3>(i, scale)}};
    } else if constexpr (BITS == 8) {
      const auto weight = [&](int j) {
        return (raised_byte(words.elements[j / 4], j % 4) - raised_byte(scale_and_zero, 0)) * scale;
      };
      Bytes16 pairs;
      EACH(j, 4)
        pairs.elements[j] = Element::pack(weight(8 * i + 2 * j), weight(8 * i + 2 * j + 1));
      return pairs;
    } else {
      return words;
    }
  }

  template <int I>
  DEVICE u32 nibbles(int word, float scale) const {
    constexpr u32 SIGNS = 0x80008000, ONES = is_same<Element, half> ? 0x3c003c00 : 0x3f803f80;
    const u32 zeros = raised_nibbles<I % 2>((scale_and_zero & 15) * 0x11111111);
    const u32 levels =
        multiply_add_pairs<Element>(raised_nibbles<I>(words.elements[word]), ONES, zeros ^ SIGNS);
    return multiply_add_pairs<Element>(levels, Element::pack(scale, scale), SIGNS);
  }
};

// Writes the weights out in 16 bits. Four lanes share a run of nibbles, so that they store in line.
template <int THREADS>
DEVICE void unpack(const char* from, Bytes16* to) {
  const i64 i = i64(block_index()) * THREADS + thread_index();
  await_previous_kernel();
  if (i >= i64(COLUMNS) * (DEPTH / 8)) return;
  const char* column = from + i / (DEPTH / 8) * PITCH;
  const u32 term = i % (DEPTH / 8) * 8;
  Run run{{}, reinterpret_cast<const u32*>(column + SCALES_AT)[term / BLOCK]};
  EACH(j, BITS / 4)
    run.words.elements[j] = reinterpret_cast<const u32*>(column)[term * BITS / 32 + j];
  to[i] = run.eight(0);
}
