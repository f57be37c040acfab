#pragma once

#include "model/tensor.h"

namespace kiln {

/// An element passes when |got - want| <= atol + rtol |want|. Integers must be equal, and NaN
/// equals NaN.
struct Tolerance {
  double rtol, atol;
};

struct Comparison {
  int64_t count = 0, outside = 0;
  int64_t stray_non_finite = 0;  ///< Where either side is NaN or infinite, and the other differs.
  double relative_error = 0;     ///< In the L2 norm, over finite elements.
  std::string worst;             ///< The element that is furthest outside, with both values.

  /// "3 of 10 elements differ; the worst is ..."
  std::string describe_outliers() const;
};

/// The shapes must be equal.
Comparison compare(const Tensor& got, const Tensor& want, Tolerance tolerance);

/// Over finite elements.
double root_mean_square(const Tensor& tensor);

}  // namespace kiln
