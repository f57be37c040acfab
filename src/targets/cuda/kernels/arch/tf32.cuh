// TF32 is float32 with 10 bits of mantissa. The tensor cores ignore the other 13.
#pragma once

#include <common/scalar.cuh>

constexpr u32 TF32_DROPPED_BITS = 0x1fff;

// Adds half a unit in the last place, so that the truncation rounds to nearest. In a NaN the
// carry could reach the sign, and leave a zero.
DEVICE u32 round_to_tf32(u32 word) {
  return op::is_nan(bit_cast<float>(word)) ? word : word + (TF32_DROPPED_BITS + 1) / 2;
}

// What the truncation of a float loses. It is NaN for an infinity.
DEVICE float tf32_residual(u32 word) {
  return bit_cast<float>(word) - bit_cast<float>(word & ~TF32_DROPPED_BITS);
}
