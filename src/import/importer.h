#pragma once

#include <set>

#include "ir/graph.h"
#include "model/model.h"

namespace kiln {

/// The inputs that a graph is built for: the model's own, or a special case of them. The open axes
/// of its tensors are the size symbols, numbered in order.
struct Signature {
  std::vector<onnx::ValueInfo> inputs;
  NamedTensors values;  ///< Inputs whose very elements are fixed.
  /// Whether the model has computed these inputs. Their elements are then taken for sizes where
  /// they decide a shape, as they may differ in every run.
  bool is_inner = false;
  int stage = 0;  ///< How many graphs of the same work come before this one.
};

/// Whether enough is known of an input to build a graph: what it is and, for a tensor, its rank.
bool is_settled(const onnx::ValueInfo& input);

/// What a signature leaves open that decides a rank or an axis, beside any input that is not
/// settled.
struct Unknowns {
  std::set<std::string> shapes, values;  ///< Names of inputs.
  /// Set instead if the nodes were refused under the assumption that no open size is broadcast.
  /// Sizes that break one of these checks need a special case, and any others get the `refusal`.
  std::shared_ptr<const Symbols> assumed;
  std::string refusal;
};

/// Nodes to run, and the values that are wanted of them.
struct Work {
  std::vector<const onnx::ModelNode*> nodes;
  std::vector<std::string> outputs;
};

Work work_of(const onnx::ModelGraph& graph);

/// A value whose length on one axis depends on data. The graph makes a longer one, and that length.
struct Truncation {
  std::string name, padded, length;
  int axis;
};

/// An input of this name takes the seed and the number of the run, for random operators.
constexpr std::string_view kDrawInput = "the number of the run";

/// A GroupQueryAttention with this flag takes rows that are padded on the left, all with a full
/// past.
constexpr std::string_view kPaddedOnTheLeft = "padded on the left";

/// As much of some work as one graph can do, and what must follow it, in this order.
struct Segment {
  Graph graph;                       ///< With nothing optimised beyond arithmetic on shapes.
  std::vector<std::string> results;  ///< The names of its outputs.
  std::vector<Truncation> truncations;
  std::vector<const onnx::ModelNode*> host_nodes;
  Work rest;
  Signature rest_signature;

  bool is_whole() const { return truncations.empty() && host_nodes.empty() && rest.nodes.empty(); }
};

class ExpertPatterns;

/// Turns the nodes of one model into graphs.
class Translator {
 public:
  /// Whether the host runs a node, between graphs.
  using IsHost = bool (*)(const onnx::ModelNode&);

  /// Refuses a model with operators that are not supported, naming them all.
  Translator(const onnx::Model& model, IsHost is_host);

  std::variant<Segment, Unknowns> translate(const Work& work, const Signature& signature) const;

 private:
  const onnx::Model& model_;
  IsHost is_host_;
  std::shared_ptr<std::vector<std::string>> origins_;
  std::shared_ptr<const ExpertPatterns> experts_;
};

}  // namespace kiln
