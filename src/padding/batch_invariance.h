#pragma once

#include "ir/builder.h"

/// What batch_invariant asks of a graph, on every target.
namespace kiln::padding {

/// Throws an InputError that names the first node by which one row of the batch can change another.
/// The batch is the first axis of the inputs.
void require_independent_rows(const Graph& graph);

/// How a sum along an open axis is split depends on that axis's size, and on where in it the live
/// terms lie. This takes such sums in float64, whose last bits are then rounded away.
Graph sum_open_axes_in_float64(const Graph& graph, Builder::Options options);

}  // namespace kiln::padding
