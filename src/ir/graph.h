#pragma once

#include "ir/alias.h"
#include "ir/symbols.h"

namespace kiln {

struct Node;

/// A node has one result, so it stands for that value.
using Value = const Node*;
using Values = std::vector<Value>;

/// Indices into Graph::origins.
using Origins = std::vector<int>;

struct Node {
  Op op;
  Values inputs;
  Type type;
  int id = 0;               ///< The position in its graph.
  mutable Origins origins;  ///< For messages only: no part of what the node is.
  mutable Aliases aliases;  ///< Nor are these.

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&op);
  }
  template <class... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(op) || ...);
  }
  bool applies(ScalarOp function) const {
    return is<op::Elementwise>() && as<op::Elementwise>()->function == function;
  }
  /// Whether it only picks elements of its operand, by a rule on their coordinates.
  bool is_view() const { return is<op::Reshape, op::Transpose, op::Broadcast, op::Slice>(); }

  /// Whether it needs all of each operand in memory, and cannot be computed an element at a time.
  bool has_extern_kernel() const {
    return is<op::Scan, op::SegmentIds, op::TileList, op::Sort, op::Scatter, op::Update, op::Sample,
              op::Nms, op::RoiAlign, op::Fft, op::Recurrent, op::LinearAttention, op::GroupedMatMul,
              op::Statistics>() ||
           (is<op::Concat>() && inputs.size() > op::Concat::kMostFusedParts);
  }

  bool is_packed_attention() const { return is<op::Attention>() && rank() == 3; }
  bool is_matmul() const { return is<op::MatMul, op::QuantisedMatMul>(); }
  /// The windows and groups of any kind of convolution. Null for any other node.
  const op::Conv* conv() const;
  /// What either kind of attention does to its scores. Null for any other node.
  const op::Attention* attention() const;
  /// Whether it is any kind of matmul or convolution. ProductOperands then names its operands.
  bool is_product() const { return is_matmul() || conv(); }
  bool is_quantised() const { return is<op::QuantisedMatMul, op::QuantisedConv>(); }
  /// Whether it is any kind of convolution, or a pooling.
  bool has_windows() const { return conv() || is<op::Pool>(); }

  std::string_view name() const;
  DType dtype() const { return type.dtype; }
  const Shape& shape() const { return type.shape; }
  int rank() const { return static_cast<int>(type.shape.size()); }
  /// A negative axis counts from the end.
  const Dim& dim(int axis) const { return type.shape[axis < 0 ? axis + rank() : axis]; }
};

/// The operands that the score_mod of an attention or a block mask reads. Other nodes have none.
Values terms_of(Value node);
/// Those of a packed attention, or of its block mask. Null for any other node.
Value offsets_of(Value node);

void add_origins(Origins& origins, const Origins& more);

/// Nodes in an order in which they can run. They never change: a pass builds a new graph.
class Graph {
 public:
  Graph();
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  /// A graph with no nodes, which shares the symbols and origins of this one.
  Graph empty_like() const;

  Value append(Op op, Values operands, Type type, Origins from = {});

  /// Drops what no output needs, apart from inputs, and renumbers the rest.
  void remove_dead_nodes();

  const Values& nodes() const { return nodes_; }
  size_t size() const { return nodes_.size(); }

  /// For each node, how many operands and outputs it is.
  std::vector<int> use_counts() const;

  /// For each node, whether it or any node beneath it passes `test`.
  std::vector<bool> depends_on(const std::function<bool(Value)>& test) const;

  /// The first ONNX node that `node` came from, for a message.
  std::string origin_of(Value node) const;

  Values inputs, outputs;
  std::shared_ptr<Symbols> symbols;
  std::shared_ptr<std::vector<std::string>> origins;  ///< Descriptions of the ONNX nodes.

 private:
  std::vector<std::unique_ptr<Node>> storage_;
  Values nodes_;
};

/// Throws std::logic_error, naming the node, if any breaks its operator's rules.
void verify(const Graph& graph);

}  // namespace kiln
