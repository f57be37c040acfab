#pragma once

#include "ir/graph.h"
#include "targets/executable.h"

namespace kiln::ref {

/// Evaluates each node in turn, on a copy of the weights.
std::unique_ptr<Executable> compile(const Graph& graph);

}  // namespace kiln::ref
