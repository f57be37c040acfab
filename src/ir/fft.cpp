// A length with small prime factors takes Stockham's form of the Cooley-Tukey algorithm, which
// needs no reordering. Any other takes Bluestein's, which pads to a power of two.

#include "ir/fft.h"

#include <bit>
#include <numbers>

#include "ir/evaluate_extern.h"
#include "support/progress.h"

namespace kiln {

struct FftPlan::Numbers {
  using Lanes [[gnu::vector_size(16)]] = double;

  Numbers operator+(const Numbers& x) const { return {real + x.real, imaginary + x.imaginary}; }
  Numbers operator-(const Numbers& x) const { return {real - x.real, imaginary - x.imaginary}; }
  Numbers operator*(const Number& x) const {
    return {real * x.real() - imaginary * x.imag(), real * x.imag() + imaginary * x.real()};
  }
  Numbers times_i() const { return {-imaginary, real}; }
  /// To do this before and after a transform inverts it.
  Numbers swapped() const { return {imaginary, real}; }

  Lanes real, imaginary;
};

namespace {

constexpr int64_t kLargestFftRadix = 61;

/// Their product falls short of a length with a larger prime factor.
Extents small_factors_of(int64_t length) {
  Extents radices;
  for (; length % 4 == 0; length /= 4) radices.push_back(4);
  for (int64_t prime = 2; prime <= kLargestFftRadix; ++prime) {
    for (; length % prime == 0; length /= prime) radices.push_back(prime);
  }
  return radices;
}

/// Clockwise, by so many steps, of which `period` make a turn.
std::complex<double> turned_by(int64_t steps, int64_t period) {
  const double turns = static_cast<double>(steps % period) / static_cast<double>(period);
  return std::polar(1.0, -2 * std::numbers::pi * turns);
}

}  // namespace

FftPlan::FftPlan(const op::Fft& op, int64_t length)
    : length_(length), is_inverse_(op.is_inverse), radices_(small_factors_of(length)) {
  int64_t padded = length;
  if (count_of(radices_) != length) {
    padded = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length - 1));
    radices_ = small_factors_of(padded);
  }
  for (int64_t i = 0; i < padded; ++i) roots_.push_back(turned_by(i, padded));
  if (padded == length) return;

  for (int64_t i = 0; i < length; ++i) chirp_.push_back(turned_by(i * i, 2 * length));
  std::vector<Numbers> room(2 * padded);
  for (int64_t i = 0; i < length; ++i)
    room[i] = room[(padded - i) % padded] =
        Numbers{Numbers::Lanes{1}, Numbers::Lanes{}} * std::conj(chirp_[i]);
  const Numbers* spectrum = stockham(room.data(), &room[padded]);
  for (int64_t i = 0; i < padded; ++i)
    filter_.push_back(Number(spectrum[i].real[0], spectrum[i].imaginary[0]) /
                      static_cast<double>(padded));
}

// A pass splits each of `stride` interleaved transforms into `radix` of `rest` numbers.
FftPlan::Numbers* FftPlan::stockham(Numbers* x, Numbers* spare) const {
  int64_t stride = 1;
  for (const int64_t radix : radices_) {
    const int64_t span = std::ssize(roots_) / radix;
    for (int64_t start = 0; start < span; start += stride) {
      for (int64_t i = 0; i < stride; ++i) {
        const Numbers* const from = x + start + i;
        Numbers* const to = spare + radix * start + i;
        if (radix == 4) {
          const Numbers even = from[0] + from[2 * span], odd = from[span] + from[3 * span],
                        along = from[0] - from[2 * span],
                        across = (from[span] - from[3 * span]).times_i();
          to[0] = even + odd;
          to[stride] = (along - across) * roots_[start];
          to[2 * stride] = (even - odd) * roots_[2 * start];
          to[3 * stride] = (along + across) * roots_[3 * start];
          continue;
        }
        for (int64_t k = 0; k < radix; ++k) {
          Numbers sum = from[0];
          for (int64_t j = 1, power = k; j < radix; ++j) {
            sum = sum + from[j * span] * roots_[power * span];
            power += power + k < radix ? k : k - radix;
          }
          to[k * stride] = sum * roots_[k * start];
        }
      }
    }
    stride *= radix;
    std::swap(x, spare);
  }
  return x;
}

// As j k = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution with a chirp.
FftPlan::Numbers* FftPlan::bluestein(Numbers* x, Numbers* spare) const {
  const int64_t padded = std::ssize(roots_);
  for (int64_t i = 0; i < padded; ++i) x[i] = i < length_ ? x[i] * chirp_[i] : Numbers{};
  const Numbers* const spectrum = stockham(x, spare);
  for (int64_t i = 0; i < padded; ++i) x[i] = (spectrum[i] * filter_[i]).swapped();
  const Numbers* const convolved = stockham(x, spare);
  for (int64_t i = 0; i < length_; ++i) x[i] = convolved[i].swapped() * chirp_[i];
  return x;
}

template <class T>
void FftPlan::transform(const T* from, T* to, int64_t inner, int64_t parts, int64_t first,
                        int64_t last) const {
  std::vector<Numbers> room(2 * roots_.size());
  Numbers *const x = room.data(), *const spare = x + roots_.size();
  const double scale = is_inverse_ ? 1 / static_cast<double>(length_) : 1;
  const auto start_of = [&](int64_t signal) {
    return signal / inner * length_ * inner + signal % inner;
  };
  for (int64_t signal = first; signal < last; signal += 2) {
    check_deadline_if_due();
    const std::array starts = {start_of(signal), start_of(std::min(signal + 1, last - 1))};
    for (int64_t i = 0; i < length_; ++i) {
      const T *a = from + (starts[0] + i * inner) * parts,
              *b = from + (starts[1] + i * inner) * parts;
      const Numbers own = {Numbers::Lanes{a[0], b[0]},
                           parts == 2 ? Numbers::Lanes{a[1], b[1]} : Numbers::Lanes{}};
      x[i] = is_inverse_ ? own.swapped() : own;
    }
    const Numbers* const result = chirp_.empty() ? stockham(x, spare) : bluestein(x, spare);
    for (int64_t i = 0; i < length_; ++i) {
      const Numbers own = is_inverse_ ? result[i].swapped() : result[i];
      for (const int lane : {0, 1}) {
        T* const number = to + 2 * (starts[lane] + i * inner);
        number[0] = static_cast<T>(own.real[lane] * scale);
        number[1] = static_cast<T>(own.imaginary[lane] * scale);
      }
    }
  }
}

template void FftPlan::transform(const float*, float*, int64_t, int64_t, int64_t, int64_t) const;
template void FftPlan::transform(const double*, double*, int64_t, int64_t, int64_t, int64_t) const;

void evaluate_into(Tensor& out, const op::Fft& op, const std::vector<Tensor>& in) {
  const Extents& shape = in[0].shape();
  std::vector<double> results(out.count());
  FftPlan(op, shape[1])
      .transform(in[0].values<double>().data(), results.data(), shape[2], shape[3], 0,
                 shape[0] * shape[2]);
  out.write<double>(0, results);
}

}  // namespace kiln
