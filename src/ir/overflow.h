#pragma once

#include "ir/graph.h"

/// Where a float16 overflow can start.
namespace kiln {

/// The least magnitude that rounds to infinity in float16.
constexpr float kHalfOverflow = 65520;

/// Whether it is infinite where its last operand is zero, as a tiny one becomes in float16.
inline bool has_pole(ScalarOp function) {
  return function == ScalarOp::Div || function == ScalarOp::Rsqrt || function == ScalarOp::Log;
}

/// Whether a library or a handwritten kernel rounds this value to float16, with no check.
inline bool is_rounded_unchecked(Value node) {
  if (node->dtype() != DType::F16) return false;
  if (!node->attention())
    return node->is_product() || node->is<op::Scatter, op::Recurrent, op::GroupedMatMul>();
  // Attention averages its values, so only they can make its result too large.
  Value values = node->inputs[2];
  while (values->is_view()) values = values->inputs[0];
  return is_rounded_unchecked(values);
}

}  // namespace kiln
