#pragma once

#include "import/node_context.h"

namespace kiln {

/// The outputs of an If whose condition follows from sizes and whose branches are both tables of
/// floats, as views of the two tables joined. Empty for any other If. Longrope picks its rotary
/// tables so, and the model then stays one graph.
Values choose_between_tables(NodeContext& n, const NamedTensors& initializers);

}  // namespace kiln
