#pragma once

#include "import/node_context.h"

namespace kiln {

/// `data` with some of its rows replaced by `updates`, if their `positions` are known to step
/// evenly. That is how PyTorch exports `x[a:b] = y`, and it then needs no scatter. Otherwise null.
Value assign_to_slice(NodeContext& n, Formula data, Value positions, Formula updates);

}  // namespace kiln
