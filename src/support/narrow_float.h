#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace kiln {

/// Which codes of a float are not numbers.
enum class Specials : uint8_t {
  Ieee,
  NanOnTop,      ///< The largest code is NaN, and there is no infinity.
  NanForMinus0,  ///< There is no infinity, and the exponent's bias is one more.
  None,
};

/// A float of at most 16 bits: a sign, `Exponent` bits and `Fraction` bits.
template <int Exponent, int Fraction, Specials Kind = Specials::Ieee>
struct NarrowFloat {
  std::conditional_t<(Exponent + Fraction > 7), uint16_t, uint8_t> bits = 0;

  NarrowFloat() = default;

  /// Rounds once, to nearest even. Overflow gives infinity, or else NaN, or else the largest
  /// number.
  explicit NarrowFloat(double value) {
    const double magnitude = std::fabs(value);
    int code = kLargest + 1;
    if (magnitude < power_of_two(1 << Exponent)) {
      const int exponent =
          std::max(int(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, 1 - kBias);
      // Adding 2^52 leaves the rounded count of steps in the low bits. The count includes the
      // leading one, so that a carry into the next exponent needs no special case.
      const auto steps =
          std::bit_cast<uint64_t>(magnitude * power_of_two(Fraction - exponent) + 0x1p52);
      code = ((exponent + kBias - 1) << Fraction) + uint16_t(steps);
    }
    code = std::min(code, Kind == Specials::None ? kLargest : kLargest + 1);
    if (Kind == Specials::Ieee && std::isnan(value)) code |= 1 << (Fraction - 1);
    const bool has_sign = std::signbit(value) && (code != 0 || Kind != Specials::NanForMinus0);
    bits = code | (has_sign ? kSign : 0);
  }

  explicit operator double() const {
    const int code = bits & (kSign - 1), exponent = code >> Fraction,
              fraction = code % (1 << Fraction);
    double magnitude = Kind == Specials::Ieee && fraction == 0 ? INFINITY : NAN;
    if (code <= kLargest && (bits != kSign || Kind != Specials::NanForMinus0)) {
      const int steps = exponent == 0 ? fraction : fraction | 1 << Fraction;
      magnitude = steps * power_of_two(std::max(exponent, 1) - kBias - Fraction);
    }
    return bits & kSign ? -magnitude : magnitude;
  }

 private:
  static constexpr int kSign = 1 << (Exponent + Fraction);
  static constexpr int kBias = (1 << (Exponent - 1)) - (Kind == Specials::NanForMinus0 ? 0 : 1);
  static constexpr int kLargest = kSign - 1 -
                                  (Kind == Specials::Ieee       ? 1 << Fraction
                                   : Kind == Specials::NanOnTop ? 1
                                                                : 0);

  static double power_of_two(int n) { return std::bit_cast<double>(uint64_t(n + 1023) << 52); }
};

using Float16 = NarrowFloat<5, 10>;
using BFloat16 = NarrowFloat<8, 7>;

/// The exponent of a float32, alone. It rounds a magnitude down.
struct PowerOfTwo {
  uint8_t bits = 0;

  PowerOfTwo() = default;
  explicit PowerOfTwo(double value)
      : bits(std::clamp(int(std::bit_cast<uint64_t>(std::fabs(value)) >> 52) - 1023 + 127, 0,
                        255)) {}
  explicit operator double() const { return bits == 255 ? NAN : std::ldexp(1.0, bits - 127); }
};

}  // namespace kiln
