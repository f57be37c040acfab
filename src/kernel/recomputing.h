#pragma once

#include "kernel/grouping.h"

/// Which nodes cost less to compute again than to store, and which cost nothing to store.
namespace kiln {

/// Whether it takes a few cheap instructions for each element.
bool is_light(Value node);
/// Whether it is a cast to a larger type.
bool widens(Value node);

/// Whether it is a norm along one axis, or that with its scale and bias.
bool ends_a_norm(Value node);
/// Whether it is a weighted sum of gathered floats, as one axis of a Resize is.
bool interpolates(Value node);

/// For each node, whether it is pointwise work on the result of an anchor that can do such work,
/// with nothing on the way that has to be stored.
std::vector<bool> find_free_epilogues(const Graph& graph, const GroupingRules& rules);

}  // namespace kiln
