#pragma once

#include <functional>
#include <unordered_map>

#include "ir/graph.h"
#include "tensorflow/graph_def.h"

namespace kiln::tensorflow {

/// Of a value in the ONNX graph.
using Name = std::string;
using Names = std::vector<Name>;

/// Writes an ONNX graph, node by node. It imports each node as it goes, to learn the types, sizes
/// and small values that TensorFlow finds at run time and ONNX wants as attributes.
class Writer {
 public:
  onnx::Graph graph;
  /// What new values are named after.
  std::string stem;

  void add_input(const onnx::ValueInfo& input);
  /// States `value` as an output with this name.
  void add_output(const Name& value, const std::string& name);

  Names add_many(const std::string& op, const Names& inputs, int64_t outputs,
                 const onnx::Attributes& attributes = {});
  Name add(const std::string& op, const Names& inputs, const onnx::Attributes& attributes = {}) {
    return add_many(op, inputs, 1, attributes)[0];
  }
  Name constant(const Tensor& tensor);
  /// Int64, with one axis.
  Name list(const Extents& values) {
    return constant(Tensor::of(DType::I64, {std::ssize(values)}, values));
  }
  Name scalar(DType dtype, double value) {
    return constant(Tensor::of<double>(dtype, {}, {value}));
  }
  Name cast(const Name& x, DType dtype);
  Name transpose(const Name& x, const Extents& order) {
    return add("Transpose", {x}, {{"perm", order}});
  }

  /// Null where an input has no stated rank, or a shape depends on data.
  Value find(const Name& x) const;
  /// These refuse what is not known, as `what`.
  int rank_of(const Name& x, std::string_view what) const;
  int64_t size_of(const Name& x, int axis, std::string_view what) const;
  Extents integers_in(const Name& x, std::string_view what) const;

 private:
  Name fresh_name() { return fmt::format("{}#{}", stem, ++uses_[stem]); }
  void follow(const onnx::Node& node);

  Graph shadow_;
  std::unordered_map<Name, Value> values_;
  std::unordered_map<std::string, int> uses_;
  int open_axes_ = 0;
};

/// One TensorFlow node, and the ONNX values of its inputs.
struct Call {
  const NodeDef& node;
  Names inputs;
  Writer& to;

  const Name& operator[](size_t index) const;
  Name add(const std::string& op, const Names& operands,
           const onnx::Attributes& attributes = {}) const {
    return to.add(op, operands, attributes);
  }
  /// A number of the node's own type.
  Name number(double value) const { return to.scalar(node.dtype("T"), value); }
  /// An input of integers as int64, which is all that ONNX takes for shapes and axes.
  Name wide(size_t index) const { return to.cast((*this)[index], DType::I64); }
  /// The same with one axis, where TensorFlow takes a scalar too.
  Name flat(size_t index) const { return add("Reshape", {wide(index), to.list({-1})}); }
  /// An input that must be one constant integer.
  int64_t integer(size_t index, std::string_view what) const;
};

/// The values of a node's outputs.
struct Results {
  Results(Name one) : names{std::move(one)} {}
  Results(Names many) : names(std::move(many)) {}

  Names names;
};

using Operators = std::map<std::string, std::function<Results(const Call&)>>;

// Each family has a file of its own.
void add_arithmetic_operators(Operators& operators);
void add_shape_operators(Operators& operators);
void add_image_operators(Operators& operators);

/// A vector with as many axes of size 1 after its own as make it lie along `axis` of `x`.
Name along_axis(const Call& n, const Name& vector, const Name& x, int axis);

}  // namespace kiln::tensorflow
