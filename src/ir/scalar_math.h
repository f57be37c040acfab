#pragma once

#include <cstdint>

#include "ir/scalar_op.h"

namespace kiln {

/// The reference definition of each scalar function, for T of double, int64_t or uint64_t.
/// Unused operands are ignored. Integers wrap, and dividing one by zero gives zero.
template <class T>
T apply_scalar(ScalarOp function, T a, T b, T c);

}  // namespace kiln
