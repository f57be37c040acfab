#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace kiln {

/// A 16-bit IEEE-style float with `Fraction` stored bits of precision.
template <int Fraction>
struct NarrowFloat {
  uint16_t bits = 0;

  NarrowFloat() = default;

  /// Rounds once, to nearest even.
  explicit NarrowFloat(double value) : bits(std::signbit(value) ? 0x8000 : 0) {
    const double magnitude = std::fabs(value);
    if (!(magnitude < power_of_two(kBias + 1))) {
      bits |= std::isnan(value) ? kInfinity | 1 << (Fraction - 1) : kInfinity;
      return;
    }
    const int exponent = std::max(int(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, 1 - kBias);
    // Adding 2^52 leaves the rounded count of steps in the low bits. The count includes the leading
    // one, so that a carry, into the next exponent or into infinity, needs no special case.
    const auto steps =
        std::bit_cast<uint64_t>(magnitude * power_of_two(Fraction - exponent) + 0x1p52);
    bits |= ((exponent + kBias - 1) << Fraction) + uint16_t(steps);
  }

  explicit operator double() const {
    const int exponent = (bits & kInfinity) >> Fraction, fraction = bits & ((1 << Fraction) - 1);
    double magnitude = fraction == 0 ? INFINITY : NAN;
    if ((bits & kInfinity) != kInfinity) {
      const int steps = exponent == 0 ? fraction : fraction | 1 << Fraction;
      magnitude = steps * power_of_two(std::max(exponent, 1) - kBias - Fraction);
    }
    return bits & 0x8000 ? -magnitude : magnitude;
  }

 private:
  static constexpr int kBias = (1 << (14 - Fraction)) - 1;
  static constexpr int kInfinity = 0x7fff >> Fraction << Fraction;

  static double power_of_two(int n) { return std::bit_cast<double>(uint64_t(n + 1023) << 52); }
};

using Float16 = NarrowFloat<10>;
using BFloat16 = NarrowFloat<7>;

}  // namespace kiln
