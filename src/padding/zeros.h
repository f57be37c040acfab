#pragma once

#include "ir/graph.h"

namespace kiln::padding {

/// For padded_outputs="zeros": each of these outputs that has a value for every token gets zeros at
/// the padded ones. Nothing, if the graph has no padding mask.
///
/// It takes the graph as it was imported, so the result is the same on every target, whichever
/// passes are on.
std::optional<Graph> zero_padded_outputs(const Graph& imported, const std::vector<int>& outputs);

}  // namespace kiln::padding
