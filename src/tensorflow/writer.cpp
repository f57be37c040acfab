#include "tensorflow/writer.h"

#include "import/registry.h"
#include "ir/fold.h"
#include "support/algorithm.h"

namespace kiln::tensorflow {
namespace {

constexpr int64_t kOpset = 18;

}  // namespace

void Writer::add_input(const onnx::ValueInfo& input) {
  graph.inputs.push_back(input);
  if (!input.shape) return;
  const Shape shape = mapped(*input.shape, [&](const onnx::Axis& axis) {
    return axis.size ? Dim(*axis.size) : Dim::size(open_axes_++);
  });
  values_[input.name] = shadow_.append(op::Input{input.name}, {}, {input.dtype, shape});
}

void Writer::add_output(const Name& value, const std::string& name) {
  onnx::ValueInfo& output = graph.outputs.emplace_back(onnx::ValueInfo{name});
  if (const Value known = find(value)) {
    output = {name, onnx::ValueInfo::Tensor, false, known->dtype(),
              mapped(known->shape(), [](const Dim& dim) { return onnx::Axis{dim.constant()}; })};
  }
  if (value != name) graph.nodes.push_back({name, "", "Identity", kOpset, {value}, {name}});
}

Names Writer::add_many(const std::string& op, const Names& inputs, int64_t outputs,
                       const onnx::Attributes& attributes) {
  constexpr int64_t kMostOutputs = 1 << 16;
  if (outputs < 1 || outputs > kMostOutputs)
    reject("it must have from 1 to {} outputs, found {}", kMostOutputs, outputs);
  onnx::Node node{.op_type = op, .opset = kOpset, .inputs = inputs, .attributes = attributes};
  while (std::ssize(node.outputs) < outputs) node.outputs.push_back(fresh_name());
  node.name = node.outputs[0];
  follow(node);
  return graph.nodes.emplace_back(std::move(node)).outputs;
}

// Whatever is wrong with a node is reported when the model is compiled.
void Writer::follow(const onnx::Node& node) {
  Values inputs;
  for (const Name& input : node.inputs) {
    inputs.push_back(find(input));
    if (!inputs.back() && !input.empty()) return;
  }
  shadow_.origins->assign(1, node.describe());
  try {
    NodeContext context(shadow_, node, inputs);
    const Values results = (*importer_of(node))(context).values;
    for (size_t i = 0; i < std::min(results.size(), node.outputs.size()); ++i)
      values_[node.outputs[i]] = results[i];
  } catch (const UnknownValue&) {
    return;
  } catch (const InputError&) {
    return;
  }
}

Name Writer::constant(const Tensor& tensor) {
  Name name = fresh_name();
  graph.initializers[name] = tensor;
  values_[name] = Builder(shadow_).constant(tensor);
  return name;
}

Name Writer::cast(const Name& x, DType dtype) {
  const Value known = find(x);
  return known && known->dtype() == dtype ? x
                                          : add("Cast", {x}, {{"to", int64_t{onnx_code(dtype)}}});
}

Value Writer::find(const Name& x) const {
  const auto found = values_.find(x);
  return found == values_.end() ? nullptr : found->second;
}

int Writer::rank_of(const Name& x, std::string_view what) const {
  if (!find(x))
    reject("the rank of {} must follow from the shapes that the placeholders state", what);
  return find(x)->rank();
}

int64_t Writer::size_of(const Name& x, int axis, std::string_view what) const {
  const auto size =
      shadow_.symbols
          ->resolve(find(x) ? find(x)->dim(to_axis(axis, find(x)->rank())) : Dim::size(open_axes_))
          .constant();
  if (!size) reject("{} must follow from the shapes that the placeholders state", what);
  return *size;
}

Extents Writer::integers_in(const Name& x, std::string_view what) const {
  const auto tensor = find(x) ? known_tensor(find(x)) : std::nullopt;
  if (!tensor) reject("{} must be constant", what);
  return tensor->values<int64_t>();
}

const Name& Call::operator[](size_t index) const {
  if (index >= inputs.size())
    reject("it must have at least {} inputs, found {}", index + 1, inputs.size());
  return inputs[index];
}

int64_t Call::integer(size_t index, std::string_view what) const {
  const Extents values = to.integers_in((*this)[index], what);
  if (values.size() != 1) reject("{} must be one number, found {}", what, values.size());
  return values[0];
}

Name along_axis(const Call& n, const Name& vector, const Name& x, int axis) {
  const Extents ones(std::max(n.to.rank_of(x, "the input") - axis - 1, 0), 1);
  return n.add("Reshape", {vector, n.to.list(joined({-1}, ones))});
}

}  // namespace kiln::tensorflow
