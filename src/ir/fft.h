#pragma once

#include <complex>

#include "ir/ops.h"

namespace kiln {

/// An op::Fft of one length on the host, in float64. Threads may share it.
class FftPlan {
 public:
  FftPlan(const op::Fft& op, int64_t length);

  /// Of an operand [outer, length, inner, parts], the signals from `first` up to `last`. They are
  /// numbered along the first and the third axis.
  template <class T>
  void transform(const T* from, T* to, int64_t inner, int64_t parts, int64_t first,
                 int64_t last) const;

 private:
  using Number = std::complex<double>;
  /// Two signals go through side by side, in the lanes of a vector.
  struct Numbers;

  /// Both have as many numbers as there are roots. Returns the one that has the result.
  Numbers* stockham(Numbers* x, Numbers* spare) const;
  Numbers* bluestein(Numbers* x, Numbers* spare) const;

  int64_t length_;
  bool is_inverse_;
  Extents radices_;
  std::vector<Number> roots_;           ///< Of unity, for the length that the radices make.
  std::vector<Number> chirp_, filter_;  ///< Only for Bluestein's algorithm.
};

}  // namespace kiln
