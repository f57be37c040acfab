#pragma once

#include "import/formula.h"

namespace kiln {

/// The position of the greatest or the least element along an axis, which stays with size 1. NaN
/// wins either way.
Formula find_extreme(Builder& b, const Formula& x, int axis, bool greatest, bool prefers_last);

}  // namespace kiln
