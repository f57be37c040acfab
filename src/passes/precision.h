#pragma once

#include "ir/builder.h"

namespace kiln {

/// Whether no element overflows. A lone number, such as an epsilon, must also keep its digits.
bool survives_as(DType narrow, const Tensor& constant);

/// Stores float32 weights and activations as `narrow`, starting from matmuls, attention, norms and
/// large tables. Sums, and values that a constant could push out of range, stay float32. Inputs and
/// outputs keep their types.
Graph narrow_floats(const Graph& graph, DType narrow, Builder::Options options);

/// Stores every float but the inputs as float64.
Graph widen_floats(const Graph& graph);

void restore_output_types(Graph& graph, const Graph& original);

}  // namespace kiln
