// Dequantises weight-only int4 and int8 to 16-bit floats, in registers.
//
// It uses the magic-number conversion of Kim et al. (2022, arXiv:2211.10017). An unsigned integer
// is put in the low mantissa bits of a power of two, where the last bit is worth 1. That float is
// the power plus the integer, and subtracting the zero point, raised alike, leaves the difference.
//
// The weights lie column by column, in 16 bits or as op::Unpack says. It needs this of a Config:
//   Element, N, K
//   BITS               Of a weight: 4, 8 or 16.
//   GROUP_SIZE         How many weights of a column share a scale and a zero point.
//   PITCH, SCALES_AT   In bytes: from one column to the next, and from its start to its scales.
#pragma once

#include <arch/packed_math.cuh>
#include <common/memory.cuh>

namespace packed_weights {

using Bytes16 = Vector<u32, 4>;

// Each of these holds a 16-bit constant twice.
constexpr u32 LOW_NIBBLES = 0x000f000f, HIGH_NIBBLES = 0x00f000f0, SIGNS = 0x80008000;
constexpr u32 HALF_1024 = 0x64006400;   // Its last bit is worth 1.
constexpr u32 HALF_64 = 0x54005400;     // Its bit 4 is worth 1, which spares a shift.
constexpr u32 BFLOAT_128 = 0x43004300;  // Its last bit is worth 1.
constexpr u32 HALF_ONES = 0x3c003c00, BFLOAT_ONES = 0x3f803f80;

constexpr u32 ZERO_POINT_BITS = 0xff;  // They replace the last bits of the float32 scale.

// The eight nibbles of a word as pairs of 16-bit floats, each raised by a power of two.
template <class Element>
DEVICE Bytes16 raised_nibbles(u32 word) {
  Bytes16 pairs;
  EACH(i, 4) {
    pairs.elements[i] = is_same<Element, bfloat>
                            ? mask_and_set<LOW_NIBBLES, BFLOAT_128>(word >> 4 * i)
                        : i % 2 == 1 ? mask_and_set<HIGH_NIBBLES, HALF_64>(word >> i / 2 * 8)
                                     : mask_and_set<LOW_NIBBLES, HALF_1024>(word >> 4 * i);
  }
  return pairs;
}

// Byte i of a word, plus 2^23.
DEVICE float raised_byte(u32 word, int i) {
  constexpr u32 UNDER_THE_EXPONENT =
      0x7440;  // The constant's top byte, two zero bytes, and byte 0.
  return bit_cast<float>(permute_bytes(word, BITS_OF_2_TO_23, UNDER_THE_EXPONENT + i));
}

// Sixteen bytes of neighbouring weights in one column.
template <class C>
struct WeightRun {
  using Element = typename C::Element;
  static constexpr int WEIGHTS = 128 / C::BITS;
  static_assert(C::BITS == 16 || C::GROUP_SIZE % WEIGHTS == 0, "a run has one scale");

  Bytes16 words;
  u32 scale_and_zero;

  DEVICE float scale() const { return bit_cast<float>(scale_and_zero & ~ZERO_POINT_BITS); }

  // In 4 bits: the eight raised values from 8 i on, and the zero point, raised as each of them is.
  DEVICE Bytes16 raised_values(int i) const { return raised_nibbles<Element>(words.elements[i]); }
  DEVICE Bytes16 raised_zeros(u32 signs = 0) const {
    // A multiply-add spares the integer pipe, which the values keep busy.
    const auto raised = [&](u32 nibbles, u32 power) {
      return (scale_and_zero & 15) * (nibbles / 15) + (power | signs);
    };
    const u32 even = raised(LOW_NIBBLES, is_same<Element, half> ? HALF_1024 : BFLOAT_128);
    const u32 odd = is_same<Element, half> ? raised(HIGH_NIBBLES, HALF_64) : even;
    return {{even, odd, even, odd}};
  }

  // A pair of weights, from their raised values and minus the zero point that is raised alike.
  DEVICE u32 centred_and_scaled(u32 values, u32 minus_zeros) const {
    constexpr u32 ONES = is_same<Element, half> ? HALF_ONES : BFLOAT_ONES;
    const u32 centred = fma_pairs<Element>(values, ONES, minus_zeros);
    // SIGNS is also a pair of -0, and adding that changes no product.
    return fma_pairs<Element>(centred, Element::pack(scale(), scale()), SIGNS);
  }

  // In 4 bits: the weights 8 i + 2 `pair` and the next, where `pair` need not be a constant.
  DEVICE u32 dequantised_pair(int i, u32 pair) const {
    return centred_and_scaled(raised_nibbles<Element>(words.elements[i] >> 4 * pair).elements[0],
                              raised_zeros(SIGNS).elements[0]);
  }

  // The eight weights from 8 i on, as pairs of Elements.
  DEVICE Bytes16 dequantised(int i) const {
    if constexpr (C::BITS == 4) {
      const Bytes16 minus_zeros = raised_zeros(SIGNS);
      Bytes16 pairs = raised_values(i);
      EACH(j, 4) pairs.elements[j] = centred_and_scaled(pairs.elements[j], minus_zeros.elements[j]);
      return pairs;
    } else if constexpr (C::BITS == 8) {
      const auto weight = [&](int j) {
        return (raised_byte(words.elements[j / 4], j % 4) - raised_byte(scale_and_zero, 0)) *
               scale();
      };
      Bytes16 pairs;
      EACH(j, 4) {
        pairs.elements[j] = Element::pack(weight(8 * i + 2 * j), weight(8 * i + 2 * j + 1));
      }
      return pairs;
    } else {
      return words;
    }
  }
};

// Writes all the weights out in 16 bits, for a GEMM that cannot read them packed. A thread takes
// eight, so that a warp's stores are contiguous. The Config also has THREADS.
template <class C>
struct Kernel {
  static constexpr int THREADS = C::THREADS;

  DEVICE static void run(const char* from, Bytes16* to) {
    const i64 i = i64(block_index()) * THREADS + thread_index();
    await_previous_kernel();
    if (i >= i64(C::N) * (C::K / 8)) return;
    const char* column = from + i / (C::K / 8) * C::PITCH;
    const u32 k = i % (C::K / 8) * 8;
    WeightRun<C> run{{}, reinterpret_cast<const u32*>(column + C::SCALES_AT)[k / C::GROUP_SIZE]};
    EACH(j, C::BITS / 4) {
      run.words.elements[j] = reinterpret_cast<const u32*>(column)[k * C::BITS / 32 + j];
    }
    to[i] = run.dequantised(0);
  }
};

}  // namespace packed_weights
