#pragma once

#include "model/graph_index.h"

/// Small questions that a search for patterns asks of a model's nodes.
namespace kiln {

inline bool is_standard(const onnx::ModelNode& node, std::string_view op_type) {
  return node.domain.empty() && node.op_type == op_type;
}

template <class T>
bool has_attribute(const onnx::ModelNode& node, std::string_view name, const T& value) {
  const auto found = node.attributes.find(name);
  const T* own = found == node.attributes.end() ? nullptr : std::get_if<T>(&found->second);
  return own && *own == value;
}

/// Whether a scatter has no reduction.
inline bool replaces(const onnx::ModelNode& scatter) {
  return !scatter.attributes.contains("reduction") ||
         has_attribute(scatter, "reduction", std::string("none"));
}

/// A node of kExpertsDomain that takes the place of `original`.
onnx::ModelNode recognised_node(const onnx::ModelNode& original, const char* op_type,
                                onnx::Names inputs);

class NodeMatcher {
 public:
  explicit NodeMatcher(const onnx::Model& model) : model_(model), index_(model) {}

  /// Null for an input or an initializer.
  const onnx::ModelNode* maker(const std::string& name) const { return index_.maker_of(name); }
  /// Null unless it is this standard operator, with at least so many inputs.
  const onnx::ModelNode* maker(const std::string& name, std::string_view op_type,
                               size_t inputs = 1) const;
  /// The value from which a chain of these operators starts, through their first inputs.
  std::string beneath(std::string name, std::initializer_list<std::string_view> op_types) const;

  /// Null if it is none.
  const Tensor* initializer(const std::string& name) const;
  /// The elements of a short constant of integers.
  std::optional<Extents> integers(const std::string& name) const;
  bool is_zeros(const std::string& name) const;
  /// Whether they are the indices of a TopK along the last axis, which differ within a row.
  bool are_best_of_rows(const std::string& name) const;

 private:
  const onnx::Model& model_;
  onnx::GraphIndex index_;
};

}  // namespace kiln
