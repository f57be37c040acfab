#pragma once

#include "ir/graph.h"

namespace kiln {

/// Whether its operands, its attributes and its type are as its operator needs them.
bool is_well_formed(const Node& node);

}  // namespace kiln
