#pragma once

#include "import/formula.h"

namespace kiln {

/// The integers `x`, less their zero point, as int32.
Formula centred(const Formula& x, Value zero_point);

/// The floats `x`, which are scaled already, as the nearest value of the zero point's type.
Formula quantised(const Formula& x, const Formula& zero_point, bool saturates = true);

}  // namespace kiln
