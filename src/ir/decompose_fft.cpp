// A fixed length with small prime factors takes the mixed-radix Cooley-Tukey algorithm. Any other
// length, and an open one, takes Bluestein's, which pads to a power of two.

#include <numbers>

#include "ir/decompose.h"
#include "ir/formula.h"
#include "ir/radices.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

class FourierTransform {
 public:
  FourierTransform(Builder& b, bool is_inverse)
      : b_(b), turn_((is_inverse ? 2 : -2) * std::numbers::pi) {}

  /// By decimation in frequency. The product of the radices is the length.
  Formula cooley_tukey(const Formula& x, const Shape& radices) const {
    if (radices.empty()) return x;
    const Shape later = sublist(radices, 1, radices.size());
    const Dim rows = x->dim(0), radix = radices[0], rest = product(later);
    const Formula columns =
        x.reshape({rows, radix, rest, 2}).transpose({0, 2, 1, 3}).reshape({rows * rest, 2 * radix});
    const Formula mixed(b_, b_.matmul(columns, dft_matrix(radix)));
    if (later.empty()) return mixed.reshape(x->shape());
    const Shape places = {rest, radix, 1};
    const Formula twiddled = rotated(mixed.reshape({rows, rest, radix, 2}),
                                     angle(along(places, 0) * along(places, 1), rest * radix));
    return cooley_tukey(twiddled.transpose({0, 2, 1, 3}).reshape({rows * radix, rest, 2}), later)
        .reshape({rows, radix, rest, 2})
        .transpose({0, 2, 1, 3})
        .reshape(x->shape());
  }

  /// As j k = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution with a chirp, which is
  /// done by transforms of a convenient length.
  Formula bluestein(const Formula& x) const {
    constexpr int kSteps = 5;
    const Dim rows = x->dim(0), length = x->dim(1);
    Shape radices = radices_covering(2 * length - 1, kSteps);
    std::erase(radices, Dim(1));
    const Dim padded = product(radices);
    const auto chirp = [&](const Formula& k) { return angle(k * k, 2 * length); };
    const Formula own = chirp(along({length, 1}, 0)), place = along({1, padded, 1}, 1);
    const Formula filter =
        rotated(along({2}, 0).equals(0).as(DType::F64), -chirp(place.min(padded - place)));
    // The filter is transformed as one more row.
    const Formula spectra =
        cooley_tukey({b_, b_.concat({b_.pad(rotated(x, own), 1, padded, 0), filter}, 0)}, radices);
    const Formula gains = spectra.slice(0, rows, 1);
    const Formula filtered =
        times(spectra.slice(0, 0, rows), gains.slice(2, 0, 1), gains.slice(2, 1, 1));
    // To swap the parts before and after a transform inverts it.
    const Formula convolved = cooley_tukey(filtered.reverse(2), radices).reverse(2);
    return rotated(convolved.slice(1, 0, length), own) / padded;
  }

 private:
  Formula along(const Shape& shape, int axis) const { return {b_, b_.line(shape, axis)}; }

  /// Of so many steps, of which `period` make a turn. Integers keep a large count exact.
  Formula angle(const Formula& steps, const Dim& period) const {
    return (steps % period).as(DType::F64) * turn_ / period;
  }

  Formula times(const Formula& x, const Formula& real, const Formula& imaginary) const {
    const Formula sign = (along({2}, 0) * 2 - 1).as(DType::F64);
    return x * real + x.reverse(x->rank() - 1) * sign * imaginary;
  }
  Formula rotated(const Formula& x, const Formula& by) const {
    return times(x, by.map(Cos), by.map(Sin));
  }

  /// The whole transform of a short length, on the real and imaginary parts in turn.
  Formula dft_matrix(const Dim& length) const {
    const Shape shape = {length, 2, length, 2};
    const Formula identity = along(shape, 1).equals(along(shape, 3)).as(DType::F64);
    return rotated(identity, angle(along(shape, 0) * along(shape, 2), length))
        .reshape({2 * length, 2 * length});
  }

  Builder& b_;
  double turn_;
};

/// Factors of a fixed length, each of which is short enough for a matrix. Nothing if it has none.
std::optional<Shape> short_factors(const Dim& length) {
  constexpr int64_t kBestRadix = 16, kLargestPrime = 61;
  if (!is_fixed(length, INT32_MAX) || length == 0) return std::nullopt;
  Extents radices;
  int64_t rest = length.offset();
  for (int64_t prime = 2; prime <= kLargestPrime; ++prime) {
    for (; rest % prime == 0; rest /= prime) {
      if (radices.empty() || radices.back() * prime > kBestRadix) radices.push_back(1);
      radices.back() *= prime;
    }
  }
  return rest == 1 ? std::optional(to_shape(radices)) : std::nullopt;
}

}  // namespace

Value decompose_fft(Builder& b, Value node) {
  const bool is_inverse = node->as<op::Fft>()->is_inverse;
  const Formula given(b, node->inputs[0]);
  const Dim outer = node->dim(0), length = node->dim(1), inner = node->dim(2);
  const Formula rows =
      given.move_axis(1, 2).as(DType::F64).reshape({outer * inner, length, given->dim(3)});
  const Formula x(b, b.pad(rows, 2, 2, 0));
  const FourierTransform transform(b, is_inverse);
  const auto radices = short_factors(length);
  Formula result = radices ? transform.cooley_tukey(x, *radices) : transform.bluestein(x);
  if (is_inverse) result = result / length;
  return result.reshape({outer, inner, length, 2}).as(node->dtype()).move_axis(2, 1);
}

}  // namespace kiln
