#pragma once

#include <unordered_map>

#include "import/node_context.h"

namespace kiln {

/// Follows sequences whose items are known while compiling, which is how PyTorch's exporter spells
/// a split or a stack. What is taken from them can stay in the graph.
class KnownSequences {
 public:
  bool empty() const { return items_.empty(); }
  bool has(const std::string& name) const { return items_.contains(name); }

  /// Learns the sequence that the node makes, or returns its tensor. It does neither with a node
  /// that only the host can run, or that the host will refuse.
  Value follow(NodeContext& n);

 private:
  std::unordered_map<std::string, Values> items_;
};

}  // namespace kiln
