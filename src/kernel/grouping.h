#pragma once

#include "kernel/indexing.h"

/// The first half of fusion: anchors, and groups of other nodes that each make one generated
/// kernel.
namespace kiln {

/// The element of a node at coordinates that are spelled in a group's variables. For a Fill or an
/// Update, they are those of its part, beneath any reshapes.
struct Element {
  Value node;
  Coordinates at;
};

/// A node that has a handwritten kernel or a library's, such as a matmul, and where that finds
/// things.
struct Anchor {
  Value node;
  Value destination;  ///< What it stores: the node, or a transpose of an attention.
  /// All but the terms of a score_mod. That of an op::Unpack is a view of the packed words.
  std::vector<StridedView> operands;

  /// Where one of a product's operands after the first two lies.
  const StridedView& view_of(Value operand) const;
};

/// What one launch could compute. It visits every combination of its variables, and all its
/// reductions run over the same ones, the columns.
struct Group {
  Value root = nullptr;  ///< Its last node.
  Values members;        ///< The nodes that it computes, from the root back.
  Coordinates rows, columns;
  bool reduces = false;
  std::vector<Element> results;  ///< What it stores, or the terms of its anchor's score_mod.
  std::optional<Anchor> anchor;  ///< Where the root is one.
};

struct Partition {
  std::vector<Group> groups;    ///< In an order in which they can run.
  std::vector<bool> is_stored;  ///< For each node. Groups load those that they do not store.
};

/// What grouping asks of a target.
class GroupingRules {
 public:
  bool fuses_kernels = true;
  /// Whether a generated kernel can store at a place that it has loaded, as an Update does.
  bool generates_updates = false;
  /// Whether a generated kernel may reduce rows that it reaches through any views, and compute a
  /// norm or an interpolation at several places, rather than read it from memory.
  bool recomputes_freely = false;

  virtual ~GroupingRules() = default;
  /// Whether an anchor can read this operand in place. Otherwise it is given a dense copy.
  virtual bool can_read(Value anchor, int operand, const StridedView& view) const = 0;
  /// Whether a node's kernel can add a residual, or do other pointwise work, for nothing.
  virtual bool takes_residual(Value /*node*/) const { return false; }
};

/// What a Fill or an Update writes into its result. Null for any other node.
Value part_written_by(Value node);

/// For each node, whether it follows in a few light steps from inputs and smaller values, as masks
/// do. Each reader recomputes such a node.
std::vector<bool> find_cheap_nodes(const Graph& graph);

Partition partition(const Graph& graph, const GroupingRules& rules);

/// Where a reduction that belongs to `group` reads its operand, for its own element `at`.
Coordinates reduced_coordinates(const Group& group, Value reduction, Coordinates at);

}  // namespace kiln
