#pragma once

#include "ir/graph.h"

/// Follows the batch, or the positions of a sequence, from node to node.
namespace kiln::padding {

/// Where they lie in a tensor. A reshape may have joined them with others, as in [batch * heads,
/// length, size], so they are a part of an axis: coordinate / inner % extent.
struct AxisPart {
  int axis = 0;
  Dim extent, inner = 1;

  bool operator==(const AxisPart&) const = default;
};

/// Where a part of an operand lies in the node's result. Nothing, if the node mixes its elements,
/// moves them along it, or leaves some out.
std::optional<AxisPart> part_in_result(Value node, int operand, const AxisPart& part);

/// How an operand depends on a part of a node's result.
struct OperandPart {
  bool is_mixed = false;
  std::optional<AxisPart> part;  ///< Nothing, if every coordinate reads the same elements.
};

OperandPart part_in_operand(Value node, int operand, const AxisPart& part);

}  // namespace kiln::padding
