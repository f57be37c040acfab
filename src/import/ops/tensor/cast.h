#pragma once

#include "ir/formula.h"

namespace kiln {

/// The float32 `x` as an 8-bit or 4-bit float. If it `saturates`, a value beyond the range of
/// `dtype` becomes the nearest finite one.
Formula to_tiny_float(Formula x, DType dtype, bool saturates);

/// The same as float8e8m0, rounded "up", "down" or to the "nearest".
Formula to_power_of_two(Formula x, const std::string& mode, bool saturates);

}  // namespace kiln
