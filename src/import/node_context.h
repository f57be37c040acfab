#pragma once

#include <set>

#include "ir/builder.h"
#include "model/model.h"
#include "support/error.h"

namespace kiln {

/// Thrown when a rank, an axis or a size depends on the elements of `value`.
struct UnknownValue {
  Value value;
};

/// One ONNX node, and the builder of its meaning. It notes what its importer asks for, so that an
/// input or attribute that would be dropped in silence is an error instead.
class NodeContext : public Builder {
 public:
  NodeContext(Graph& graph, const onnx::Node& node, Values inputs, int64_t opset);

  int64_t opset() const { return opset_; }
  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  bool wants_output(int index) const {
    return index < output_count() && !node_.outputs[index].empty();
  }

  bool has_input(int index) const { return index < std::ssize(inputs_) && inputs_[index]; }
  Value input(int index);
  /// An input that must have this rank.
  Value input(int index, int rank);
  Value optional_input(int index) { return has_input(index) ? input(index) : nullptr; }
  Values all_inputs();

  /// The elements of an input, which must be known while compiling.
  std::vector<Dim> dims(int index);
  Extents integers(int index);
  double number(int index);
  /// An input of one integer that may differ in every run, such as the length of a cache.
  Dim count(int index);
  /// An input that holds a shape.
  Shape shape(int index);

  /// A list that older opsets give as an attribute, and newer ones as an input.
  std::optional<Extents> integers(std::string_view name, int index);

  template <class T>
  std::optional<T> find(std::string_view name) {
    const onnx::Attribute* attribute = find_attribute(name);
    if (!attribute) return std::nullopt;
    if (const T* value = std::get_if<T>(attribute)) return *value;
    reject("the attribute '{}' has the wrong type", name);
  }
  template <class T>
  T get(std::string_view name) {
    if (auto value = find<T>(name)) return *value;
    reject("the attribute '{}' is missing", name);
  }
  int64_t integer(std::string_view name, int64_t fallback) {
    return find<int64_t>(name).value_or(fallback);
  }
  double real(std::string_view name, float fallback) {
    return find<float>(name).value_or(fallback);
  }
  bool flag(std::string_view name, bool fallback = false) { return integer(name, fallback) != 0; }
  /// For an attribute that cannot change what is computed here.
  void ignore(std::string_view name) { find_attribute(name); }

  /// `x` in the precision of its arithmetic, for an operator that should round only once.
  Value widen(Value x) { return cast(x, widened(x->dtype())); }

  void reject_leftovers() const;

 private:
  const onnx::Attribute* find_attribute(std::string_view name);

  Symbols& symbols_;
  const onnx::Node& node_;
  Values inputs_;
  int64_t opset_;
  std::set<int> inputs_read_;
  std::set<std::string, std::less<>> attributes_read_;
};

/// An axis that may count from the end, as one that does not.
int to_axis(int64_t axis, int rank);
Axes to_axes(const Extents& axes, int rank);

}  // namespace kiln
