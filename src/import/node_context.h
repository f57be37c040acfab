#pragma once

#include "import/attribute_reader.h"
#include "ir/formula.h"

namespace kiln {

/// Thrown when a rank, an axis or a size depends on the elements of `value`.
struct UnknownValue {
  Value value;
  bool is_bound = false;  ///< If so, it needs no graph of its own once it has been computed.
};

Value beneath_reshapes(Value value);

/// Whether `value` has an integer for each output, as the lengths of a Split do. Such a list may be
/// longer than those that are folded.
bool lists_outputs(Value value, const onnx::ModelNode& node);

/// One ONNX node, and the builder of its meaning. It notes what its importer asks for, so that an
/// input or attribute that would be dropped in silence is an error instead.
class NodeContext : public Builder, public AttributeReader {
 public:
  struct Length {
    int axis;
    Value value;
  };

  NodeContext(Graph& graph, const onnx::ModelNode& node, Values inputs);

  /// Adds the nodes of a subgraph with one input and one output to this graph.
  std::function<Value(const onnx::ModelGraph& body, Value argument)> call;

  int output_count() const { return static_cast<int>(node().outputs.size()); }
  bool wants_output(int index) const {
    return index < output_count() && !node().outputs[index].empty();
  }

  bool has_input(int index) const { return index < std::ssize(inputs_) && inputs_[index]; }
  Value input(int index);
  /// An input that must have this rank.
  Value input(int index, int rank);
  Value optional_input(int index) { return has_input(index) ? input(index) : nullptr; }
  Values all_inputs();

  Formula operator[](int index) { return {*this, input(index)}; }
  Formula operator()(Value value) { return {*this, value}; }
  /// The coordinates on one axis, with size 1 on the others.
  Formula along(const Shape& shape, int axis) { return (*this)(line(shape, axis)); }
  /// An input of one element, as a scalar.
  Formula scalar_input(int index) { return (*this)[index].reshape({}); }
  /// The first input, which must have a batch, channels, and at least this many more axes.
  Formula image(int least_axes = 1);
  /// The type that an attribute names, by ONNX's number.
  DType dtype(std::string_view name, DType fallback);

  /// The elements of an input, which must be known while compiling.
  std::vector<Dim> dims(int index);
  Extents integers(int index);
  std::vector<double> numbers(int index);
  double number(int index);
  /// An input of one integer that may differ in every run, such as the length of a cache.
  Dim count(int index);
  /// An input of integers of either sign that may differ in every run, such as a slice's starts.
  std::vector<Dim> bounds(int index);
  /// The same for the sizes that some axes are to have.
  Shape new_sizes(int index);
  /// An input that holds a shape.
  Shape shape(int index);

  /// A size that must be known while compiling.
  int64_t fixed(const Dim& dim);

  /// A list that older opsets give as an attribute, and newer ones as an input.
  std::optional<Extents> integers(std::string_view name, int index);

  /// Says that only the start of an output counts, up to a length on `axis` that the graph
  /// computes.
  void truncate(int output, int axis, Value length) { lengths_[output] = {axis, length}; }
  const std::map<int, Length>& lengths() const { return lengths_; }

  /// `x` in the precision of its arithmetic, for an operator that should round only once.
  Value widen(Value x) { return cast(x, widened(x->dtype())); }

  void reject_leftovers() const;

 private:
  Symbols& symbols_;
  Values inputs_;
  std::set<int> inputs_read_;
  std::map<int, Length> lengths_;
};

}  // namespace kiln
