#pragma once

#include "import/node_context.h"

namespace kiln {

/// The weights of all the groups of an op::GroupedMatMul, in the form that it takes.
struct GroupedWeights {
  op::GroupedMatMul form;
  Value stored;
  int64_t groups, columns, depth;

  /// From floats [G, N, K].
  static GroupedWeights of_floats(NodeContext& n, Value weights);

  /// Rows [M, 1 or S, K] times the weights of the `chosen` [M, S] groups, which must be in range.
  /// With a `bias` [G, N], which may be null.
  Formula multiply(NodeContext& n, Value rows, Value chosen, Value bias) const;
};

/// The matmul of `a` and `b` as a grouped one, if it is a batch of vectors with matrices that are
/// looked up in a table. That reads the table in place of a copy for each vector. Otherwise null.
Value as_grouped_matmul(NodeContext& n, Value a, Value b);

}  // namespace kiln
