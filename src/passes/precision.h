#pragma once

#include "ir/builder.h"
#include "passes/storage.h"

namespace kiln {

/// Stores float32 weights and activations as `narrow`, where choose_storage() says so. Inputs and
/// outputs keep their types.
Graph narrow_floats(const Graph& graph, DType narrow, Builder::Options options,
                    const NodeNames& wide_nodes);

/// Stores as `narrow` only the weights of the GEMMs that narrow_floats() would narrow.
Graph narrow_weights(const Graph& graph, DType narrow, Builder::Options options,
                     const NodeNames& wide_nodes);

/// Stores every float but the inputs as float64.
Graph widen_floats(const Graph& graph);

void restore_output_types(Graph& graph, const Graph& original);

}  // namespace kiln
