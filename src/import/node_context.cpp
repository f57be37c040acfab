#include "import/node_context.h"

#include <cmath>

#include "ir/fold.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

/// Like known_dims, but also for whole numbers that are held in floats.
std::optional<std::vector<Dim>> whole_numbers(Value value) {
  if (!is_float(value->dtype())) return known_dims(value);
  if (value->applies(ScalarOp::Cast)) return whole_numbers(value->inputs[0]);
  const auto tensor = known_tensor(value);
  const auto is_whole = [](double x) { return x == std::trunc(x) && std::fabs(x) < 0x1p53; };
  if (!tensor || !std::ranges::all_of(tensor->values<double>(), is_whole)) return std::nullopt;
  return to_shape(tensor->values<int64_t>());
}

}  // namespace

NodeContext::NodeContext(Graph& graph, const onnx::Node& node, Values inputs, int64_t opset)
    : Builder(graph),
      symbols_(*graph.symbols),
      node_(node),
      inputs_(std::move(inputs)),
      opset_(opset) {}

Value NodeContext::input(int index) {
  if (!has_input(index)) reject("input {} is missing", index);
  inputs_read_.insert(index);
  // Nodes since this value's may have taught us a simpler spelling of its shape.
  const Value value = inputs_[index];
  const Type type{value->dtype(), resolve(value->shape())};
  return type == value->type ? value : add(op::Reshape{}, {value}, type);
}

Value NodeContext::input(int index, int rank) {
  const Value value = input(index);
  if (value->rank() != rank) {
    reject("the input '{}' must have rank {}, found {}", node_.inputs[index], rank, value->rank());
  }
  return value;
}

Values NodeContext::all_inputs() {
  return mapped(sequence(0, std::max<int>(std::ssize(inputs_), 1)),
                [&](int index) { return input(index); });
}

std::vector<Dim> NodeContext::dims(int index) {
  const Value value = input(index);
  if (const auto dims = whole_numbers(value)) return resolve(*dims);
  if (known_tensor(value)) reject("the input '{}' must hold whole numbers", node_.inputs[index]);
  throw UnknownValue{value};
}

Extents NodeContext::integers(int index) {
  if (const auto extents = static_extents(dims(index))) return *extents;
  throw UnknownValue{input(index)};
}

double NodeContext::number(int index) {
  const auto tensor = known_tensor(input(index));
  if (!tensor) throw UnknownValue{input(index)};
  if (tensor->count() != 1)
    reject("the input '{}' must be one number, found {}", node_.inputs[index], tensor->describe());
  return tensor->values<double>()[0];
}

Dim NodeContext::count(int index) {
  Value source = input(index);
  if (source->type.count() != 1 || !is_integer(source->dtype())) {
    reject("the input '{}' must be one integer, found {}", node_.inputs[index],
           source->type.to_string());
  }
  while (source->is<op::Reshape>() || source->applies(ScalarOp::Cast)) source = source->inputs[0];
  if (!source->is<op::Input>() || !is_integer(source->dtype())) return shape(index)[0];
  return resolve(Dim::size(symbols_.open_axes +
                           find_or_append(symbols_.counts, source->as<op::Input>()->name)));
}

Shape NodeContext::shape(int index) {
  Shape shape = dims(index);
  for (const Dim& dim : shape) require(Check::AtMost, 0, dim, "a size must be at least zero");
  return shape;
}

std::optional<Extents> NodeContext::integers(std::string_view name, int index) {
  return has_input(index) ? integers(index) : find<Extents>(name);
}

const onnx::Attribute* NodeContext::find_attribute(std::string_view name) {
  attributes_read_.emplace(name);
  const auto found = node_.attributes.find(name);
  return found == node_.attributes.end() ? nullptr : &found->second;
}

void NodeContext::reject_leftovers() const {
  for (int index = 0; index < std::ssize(inputs_); ++index) {
    if (has_input(index) && !inputs_read_.contains(index)) {
      reject("input {} ('{}') is not supported", index, node_.inputs[index]);
    }
  }
  for (const auto& [name, value] : node_.attributes) {
    if (!attributes_read_.contains(name)) reject("the attribute '{}' is not supported", name);
  }
}

int to_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) reject("the axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Axes to_axes(const Extents& axes, int rank) {
  Axes result = mapped(axes, [&](int64_t axis) { return to_axis(axis, rank); });
  if (std::set(result.begin(), result.end()).size() < axes.size())
    reject("the axes {} repeat", bracketed(axes));
  return result;
}

}  // namespace kiln
