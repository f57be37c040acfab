#pragma once

#include "kernel/grouping.h"

/// What a group's variables allow it to store and to reduce.
namespace kiln {

/// Those of a Reduce, a softmax or a norm. Null for any other node.
const Axes* reduction_axes(Value node);

/// The rows', and then the columns'.
Coordinates variables_of(const Group& group);

/// Whether the group meets each element exactly once, or once in each row. With `is_in_range`, the
/// element's coordinates are known to be valid at every visit, so they need not be plain.
bool can_store(const Group& group, const Element& element, bool is_in_range);

/// Divides the group's variables into rows and columns as this reduction needs, if they allow it.
bool adopt_reduction(Group& group, const Element& element, bool is_in_range);

}  // namespace kiln
