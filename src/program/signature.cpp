#include "program/signature.h"

#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln {
namespace {

Tensor with_declared_type(const onnx::Input& input, const Tensor& tensor) {
  if (tensor.dtype() == input.dtype) return tensor;
  const auto is_index = [](DType dtype) { return dtype == DType::I32 || dtype == DType::I64; };
  if (!is_index(tensor.dtype()) || !is_index(input.dtype)) {
    reject("the input '{}' must be {}, found {}", input.name, input.describe(), tensor.describe());
  }
  const Extents values = tensor.values<int64_t>();
  for (const int64_t value : values) {
    if (value != static_cast<int32_t>(value))
      reject("the input '{}' must be int32, and {} does not fit", input.name, value);
  }
  return Tensor::of(input.dtype, tensor.shape(), values);
}

/// Calls `visit(axis, size)` for each open axis, in the order of their symbols.
template <class Inputs, class Visit>
void for_each_symbol(Inputs& declared, const std::vector<Tensor>& inputs, const Visit& visit) {
  for (size_t i = 0; i < declared.size(); ++i) {
    for (int axis = 0; declared[i].shape && axis < inputs[i].rank(); ++axis) {
      if (!(*declared[i].shape)[axis].size)
        visit((*declared[i].shape)[axis], inputs[i].shape()[axis]);
    }
  }
}

const Tensor& tensor_named(const Signature& signature, const std::vector<Tensor>& inputs,
                           const std::string& name) {
  return inputs[&input_named(signature.inputs, name) - signature.inputs.data()];
}

}  // namespace

Signature signature_of(const onnx::Model& model, const std::map<std::string, int64_t>& fixed_dims) {
  Signature signature{model.inputs, {}};
  for (const auto& [label, size] : fixed_dims) {
    require_label(model.inputs, label);
    for (onnx::Input& input : signature.inputs) {
      if (!input.shape) continue;
      for (onnx::Axis& axis : *input.shape) {
        if (!axis.size && axis.label == label) axis.size = size;
      }
    }
  }
  return signature;
}

const onnx::Input& input_named(const std::vector<onnx::Input>& inputs, const std::string& name) {
  const auto found = std::ranges::find(inputs, name, &onnx::Input::name);
  if (found != inputs.end()) return *found;
  reject("there is no input '{}'; the inputs are {}", name,
         bracketed(mapped(inputs, [](const onnx::Input& input) { return input.name; })));
}

void require_label(const std::vector<onnx::Input>& inputs, const std::string& label) {
  std::vector<std::string> labels;
  for (const onnx::Input& input : inputs) {
    for (const onnx::Axis& axis : input.shape.value_or(std::vector<onnx::Axis>())) {
      if (!axis.size && !axis.label.empty()) find_or_append(labels, axis.label);
    }
  }
  if (!contains(labels, label))
    reject("no open dimension is named '{}'; the names are {}", label, bracketed(labels));
}

void require_shape(const onnx::Input& input, const Extents& shape) {
  const auto fits = [](const onnx::Axis& axis, int64_t size) {
    return axis.size.value_or(size) == size;
  };
  if (input.shape && !std::ranges::equal(*input.shape, shape, fits)) {
    reject("the input '{}' must be {}, found the shape {}", input.name, input.describe(),
           bracketed(shape));
  }
}

std::vector<Tensor> arrange_inputs(const Signature& signature, const NamedTensors& given) {
  for (const auto& [name, tensor] : given) input_named(signature.inputs, name);
  return mapped(signature.inputs, [&](const onnx::Input& input) {
    const auto found = given.find(input.name);
    if (found == given.end())
      reject("the input '{}', {}, is missing", input.name, input.describe());
    require_shape(input, found->second.shape());
    return with_declared_type(input, found->second);
  });
}

Extents sizes_of(const Signature& signature, const Symbols& symbols,
                 const std::vector<Tensor>& inputs) {
  Extents sizes;
  for_each_symbol(signature.inputs, inputs,
                  [&](const onnx::Axis&, int64_t size) { sizes.push_back(size); });
  for (const std::string& name : symbols.counts) {
    sizes.push_back(tensor_named(signature, inputs, name).values<int64_t>()[0]);
    if (sizes.back() < 0)
      reject("the input '{}' is a length, and must be at least zero, found {}", name, sizes.back());
  }
  return sizes;
}

Signature fix_unknowns(Signature signature, const Unknowns& unknowns,
                       const std::vector<Tensor>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    onnx::Input& input = signature.inputs[i];
    const bool fixes_value = unknowns.values.contains(input.name);
    if (fixes_value) signature.values[input.name] = inputs[i].cloned();
    if (!input.shape) {
      input.shape.emplace(inputs[i].rank());  // The rank may be all that is needed.
    } else if (fixes_value || unknowns.shapes.contains(input.name)) {
      input.shape = mapped(inputs[i].shape(), [](int64_t size) { return onnx::Axis{size, ""}; });
    }
  }
  return signature;
}

Signature fix_symbols(Signature signature, const Symbols& symbols, const Shape& dims,
                      const std::vector<Tensor>& inputs) {
  int symbol = 0;
  const auto is_next_mentioned = [&] {
    const Dim next = Dim::size(symbol++);
    return std::ranges::any_of(dims, [&](const Dim& dim) { return dim.mentions(next); });
  };
  for_each_symbol(signature.inputs, inputs, [&](onnx::Axis& axis, int64_t size) {
    if (is_next_mentioned()) axis.size = size;
  });
  for (const std::string& name : symbols.counts) {
    if (is_next_mentioned())
      signature.values[name] = tensor_named(signature, inputs, name).cloned();
  }
  return signature;
}

std::string key_of(const Signature& signature) {
  std::string key;
  for (const onnx::Input& input : signature.inputs) {
    const auto size_or_open = [](const onnx::Axis& axis) { return axis.size.value_or(-1); };
    key += input.shape ? bracketed(mapped(*input.shape, size_or_open)) : "?";
    if (const auto value = signature.values.find(input.name); value != signature.values.end())
      key += fmt::format("={}", value->second.bytes());
  }
  return key;
}

}  // namespace kiln
