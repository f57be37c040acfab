#pragma once

#include <cstdint>

#include "ir/scalar_op.h"

namespace kiln {

/// ScalarOp::Saturate, but for the rounding to a tiny float, which storing it does.
double saturate(double x, DType dtype);

/// The reference definition of each scalar function, for T of double, int64_t or uint64_t.
/// Unused operands are ignored. Integers wrap, and dividing one by zero gives zero.
template <class T>
T apply_scalar(ScalarOp function, T a, T b, T c);

/// Calls `body` with a zero of the type in which values of `dtype` are computed.
template <class Body>
void with_number_type(DType dtype, const Body& body) {
  if (is_float(dtype)) return body(double{});
  if (dtype == DType::U64) return body(uint64_t{});
  body(int64_t{});
}

}  // namespace kiln
