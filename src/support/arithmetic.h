#pragma once

#include <cstdint>

#include "support/error.h"

namespace kiln {

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) reject("the size {} + {} overflows 64 bits", a, b);
  return sum;
}

inline int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) reject("the size {} * {} overflows 64 bits", a, b);
  return product;
}

/// Rounds down. Dividing by zero gives zero, which is what the shapes of empty tensors need.
inline int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return checked_multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

inline int64_t ceil_div(int64_t a, int64_t b) { return floor_div(checked_add(a, b - 1), b); }
inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace kiln
