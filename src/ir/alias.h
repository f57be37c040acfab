#pragma once

#include <memory>

#include "ir/ops.h"

namespace kiln {

/// How a value of the model is seen in a node. Passes carry these along and never heed them, so
/// that a compiled program can be compared with its model as it is.
struct Alias {
  std::string name;
  DType dtype;                             ///< In the model.
  std::vector<std::pair<Op, Type>> views;  ///< And casts, from the node to the value.

  /// Whether the value has all of the node's elements.
  bool is_whole() const;
  /// The value, given the node's.
  Tensor see(Tensor tensor, SizeValues sizes) const;
};

using Aliases = std::vector<std::shared_ptr<const Alias>>;

/// One whole alias is enough, and the first is kept.
void add_aliases(Aliases& aliases, const Aliases& more);

struct Node;

/// The aliases of a view or a cast, as its operand would have them. A broadcast passes on none.
Aliases aliases_beneath(const Node& node, const Aliases& aliases);

}  // namespace kiln
