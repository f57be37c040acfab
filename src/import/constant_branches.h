#pragma once

#include "import/node_context.h"

namespace kiln {

struct TableChoice {
  Tensor if_true, if_false;
};

/// For each output of an If, the matrices of floats that its branches give. Empty unless both
/// branches are nothing but such constants, of equal widths.
std::vector<TableChoice> tables_in_branches(AttributeReader& node,
                                            const NamedTensors& initializers);

/// The outputs of an If whose condition follows from sizes and whose branches are both tables of
/// floats, as views of the two tables joined. Empty for any other If. Longrope picks its rotary
/// tables so, and the model then stays one graph.
Values choose_between_tables(NodeContext& n, const NamedTensors& initializers);

}  // namespace kiln
