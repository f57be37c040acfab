#pragma once

#include "ir/type.h"

namespace kiln {

constexpr int kMostCoveredBits = 30;

/// `count` powers of two, as nearly equal as can be, whose product is the least that is at least
/// `length`. An algorithm of log(length) steps can so be written as a fixed number of wider steps,
/// which serve every length. The caller must keep that within 2^kMostCoveredBits.
inline Shape radices_covering(const Dim& length, int count) {
  Shape radices(count, 1);
  for (int bit = 0; bit < kMostCoveredBits; ++bit) {
    Dim& radix = radices[bit % count];
    radix = maximum(radix, indicate_less(int64_t{1} << bit, length) * (int64_t{2} << bit / count));
  }
  return radices;
}

}  // namespace kiln
