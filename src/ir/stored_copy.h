#pragma once

#include "ir/builder.h"

namespace kiln {

/// A stored copy is a Fill whose part is the whole. It says that the operand is stored, in this
/// order of elements. Its readers load it as they do an input, and nothing is precomputed from it.
inline bool is_stored_copy(Value node) {
  return node->is<op::Fill>() && node->inputs.size() == 1 && node->inputs[0]->type == node->type;
}

inline Value stored_copy(Builder& b, Value x) { return b.add(op::Fill{0}, {x}, x->type); }

}  // namespace kiln
