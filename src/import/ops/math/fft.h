#pragma once

#include "ir/formula.h"

namespace kiln {

/// The fast Fourier transform (FFT) of each row of `x`, which is float64 [rows, length, 2], with
/// the parts of a complex number last. The inverse is not divided by the length.
Formula fft(Builder& b, const Formula& x, bool is_inverse);

}  // namespace kiln
