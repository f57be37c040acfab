#pragma once

#include "tools/inputs.h"

namespace kiln {

/// A value for each size symbol: what was requested, and otherwise small ones that satisfy `graph`,
/// which may be null. If none are found, running the model will say what is wrong.
Extents choose_sizes(const Signature& signature, const Graph* graph, const InputRequest& request);

/// The indices of a gather, each with the size of the axis that it picks from. Other nodes have
/// none.
std::vector<std::pair<Value, Dim>> lookups_of(Value node);

}  // namespace kiln
