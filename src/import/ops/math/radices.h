#pragma once

#include "ir/builder.h"

namespace kiln {

/// `count` powers of two, as nearly equal as can be, whose product is the least that is at least
/// `length`. An algorithm of log(length) steps can so be written as a fixed number of wider steps,
/// which serve every length.
inline Shape radices_covering(Builder& b, const Dim& length, int count) {
  constexpr int kMostBits = 30;
  b.require(Check::AtMost, length, int64_t{1} << kMostBits, "the axis is too long");
  Shape radices(count, 1);
  for (int bit = 0; bit < kMostBits; ++bit) {
    Dim& radix = radices[bit % count];
    radix = maximum(radix, indicate_less(int64_t{1} << bit, length) * (int64_t{2} << bit / count));
  }
  return radices;
}

}  // namespace kiln
