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

// The levels of a word in pairs, each plus a power of two, whose fraction they become.
DEVICE Bytes16 raised_nibbles(u32 word) {
  Bytes16 pairs;
  EACH(i, 4) {
    pairs.elements[i] = is_same<Element, bfloat>
                            ? mask_and_set<0x000f000f, 0x43004300>(word >> 4 * i)
                        : i % 2 == 1 ? mask_and_set<0x00f000f0, 0x54005400>(word >> i / 2 * 8)
                                     : mask_and_set<0x000f000f, 0x64006400>(word >> 4 * i);
  }
  return pairs;
}

DEVICE float raised_byte(u32 word, int i) {
  return bit_cast<float>(pick_bytes(word, 0x4b000000, 0x7440 + i));
}

// TERMS neighbouring weights of a column.
struct Run {
  Bytes16 words;
  u32 scale_and_zero;

  DEVICE float scale() const { return bit_cast<float>(scale_and_zero & ~0xffU); }

  // In 4 bits: the eight levels from 8 i on, and what stands for zero among them.
  DEVICE Bytes16 raised_levels(int i) const { return raised_nibbles(words.elements[i]); }
  DEVICE Bytes16 raised_zeros() const {
    const Bytes16 all = raised_nibbles((scale_and_zero & 15) * 0x11111111);
    return {{all.elements[0], all.elements[1], all.elements[0], all.elements[1]}};
  }

  // The eight weights from 8 i on, in pairs.
  DEVICE Bytes16 eight(int i) const {
    if constexpr (BITS == 4) {
      constexpr u32 SIGNS = 0x80008000, ONES = is_same<Element, half> ? 0x3c003c00 : 0x3f803f80;
      const Bytes16 zeros = raised_zeros();
      Bytes16 pairs = raised_levels(i);
      EACH(j, 4) {
        const u32 levels =
            multiply_add_pairs<Element>(pairs.elements[j], ONES, zeros.elements[j] ^ SIGNS);
        pairs.elements[j] =
            multiply_add_pairs<Element>(levels, Element::pack(scale(), scale()), SIGNS);
      }
      return pairs;
    } else if constexpr (BITS == 8) {
      const auto weight = [&](int j) {
        return (raised_byte(words.elements[j / 4], j % 4) - raised_byte(scale_and_zero, 0)) *
               scale();
      };
      Bytes16 pairs;
      EACH(j, 4)
        pairs.elements[j] = Element::pack(weight(8 * i + 2 * j), weight(8 * i + 2 * j + 1));
      return pairs;
    } else {
      return words;
    }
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
