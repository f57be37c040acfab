// The numbers here are the field numbers of onnx.proto.

#include "ort/proto.h"

#include <protozero/pbf_writer.hpp>
#include <set>

#include "graphkiln/error.hpp"

namespace kiln::ort {
namespace {

using graphkiln::InputError;
using protozero::pbf_writer;

/// A constant with more is taken to be a weight, whose values decide no shape.
constexpr size_t kMostSmallBytes = 4096;
constexpr size_t kMostModelBytes = size_t{2000} << 20;

void check(const Ort::Status& status) {
  if (!status.IsOK()) throw InputError(status.GetErrorMessage());
}

Ort::ConstValue value_of(const Ort::ConstValueInfo& constant) {
  Ort::ConstValue value;
  check(constant.GetInitializer(value));
  return value;
}

void write_tensor(pbf_writer out, const std::string& name, const Ort::ConstValue& value) {
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
    throw InputError("strings are not supported");
  for (const int64_t size : info.GetShape()) out.add_int64(1, size);
  out.add_int32(2, info.GetElementType());
  out.add_string(8, name);
  out.add_bytes(9, static_cast<const char*>(value.GetTensorRawData()),
                value.GetTensorSizeInBytes());
}

// A nested writer drops a message that stays empty, as a scalar's shape does.
std::string type_message(const Ort::ConstTypeInfo& type) {
  const auto holding = [](uint32_t number, const Ort::TypeInfo& item) {
    std::string container, whole;
    pbf_writer(container).add_message(1, type_message(item.GetConst()));
    pbf_writer(whole).add_message(number, container);
    return whole;
  };
  const ONNXType kind = type ? type.GetONNXType() : ONNX_TYPE_UNKNOWN;
  if (kind == ONNX_TYPE_SEQUENCE)
    return holding(4, type.GetSequenceTypeInfo().GetSequenceElementType());
  if (kind == ONNX_TYPE_OPTIONAL)
    return holding(9, type.GetOptionalTypeInfo().GetOptionalElementType());
  if (kind != ONNX_TYPE_TENSOR) return "";
  const Ort::ConstTensorTypeAndShapeInfo info = type.GetTensorTypeAndShapeInfo();
  std::string shape, tensor, whole;
  for (const int64_t size : info.GetShape()) {
    std::string axis;
    if (size >= 0) pbf_writer(axis).add_int64(1, size);
    pbf_writer(shape).add_message(1, axis);
  }
  pbf_writer(tensor).add_int32(1, info.GetElementType());
  if (info.HasShape()) pbf_writer(tensor).add_message(2, shape);
  pbf_writer(whole).add_message(1, tensor);
  return whole;
}

void write_value(pbf_writer out, const Ort::ConstValueInfo& value) {
  out.add_string(1, value.GetName());
  out.add_message(2, type_message(value.TypeInfo()));
}

template <class T>
T single(const Ort::ConstOpAttr& attribute) {
  T value{};
  check(attribute.GetValue(value));
  return value;
}

template <class T>
std::vector<T> list(const Ort::ConstOpAttr& attribute) {
  std::vector<T> values;
  check(attribute.GetValueArray(values));
  return values;
}

void write_attribute(pbf_writer out, const Ort::ConstOpAttr& attribute) {
  out.add_string(1, attribute.GetName());
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_FLOAT: return out.add_float(2, single<float>(attribute));
    case ORT_OP_ATTR_INT: return out.add_int64(3, single<int64_t>(attribute));
    case ORT_OP_ATTR_STRING: return out.add_string(4, single<std::string>(attribute));
    case ORT_OP_ATTR_FLOATS:
      for (const float x : list<float>(attribute)) out.add_float(7, x);
      return out.add_int32(20, 6);
    case ORT_OP_ATTR_INTS:
      for (const int64_t x : list<int64_t>(attribute)) out.add_int64(8, x);
      return out.add_int32(20, 7);
    case ORT_OP_ATTR_STRINGS:
      for (const std::string& x : list<std::string>(attribute)) out.add_string(9, x);
      return out.add_int32(20, 8);
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor;
      check(attribute.GetTensorAttributeAsOrtValue(tensor));
      return write_tensor({out, 5}, "", tensor.GetConst());
    }
    default: throw InputError("the attribute '" + attribute.GetName() + "' cannot be read");
  }
}

void write_graph(pbf_writer out, const Ort::ConstGraph& graph, bool is_outermost);

void write_node(pbf_writer out, const Ort::ConstNode& node) {
  for (const auto& input : node.GetInputs()) out.add_string(1, input ? input.GetName() : "");
  for (const auto& output : node.GetOutputs()) out.add_string(2, output ? output.GetName() : "");
  out.add_string(3, node.GetName());
  out.add_string(4, node.GetOperatorType());
  out.add_string(7, node.GetDomain());
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    if (attribute.GetType() != ORT_OP_ATTR_GRAPH) write_attribute({out, 5}, attribute);
  }
  for (const auto& [name, body] : node.GetSubgraphs()) {
    pbf_writer attribute(out, 5);
    attribute.add_string(1, name);
    write_graph({attribute, 6}, body, false);
  }
}

void write_graph(pbf_writer out, const Ort::ConstGraph& graph, bool is_outermost) {
  for (const Ort::ConstNode& node : graph.GetNodes()) write_node({out, 1}, node);
  size_t bytes = 0;
  for (const Ort::ConstValueInfo& constant : graph.GetInitializers()) {
    if (!constant.IsConstantInitializer() || (!is_outermost && constant.IsFromOuterScope()))
      continue;
    bytes += value_of(constant).GetTensorSizeInBytes();
    if (bytes > kMostModelBytes)
      throw InputError("a part with more than 2 GB of weights is not supported");
    write_tensor({out, 5}, constant.GetName(), value_of(constant));
  }
  for (const Ort::ConstValueInfo& input : variables_of(graph)) write_value({out, 11}, input);
  for (const Ort::ConstValueInfo& output : graph.GetOutputs()) write_value({out, 12}, output);
}

std::string with_opsets(std::string model, const Ort::ConstGraph& graph) {
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    pbf_writer whole(model), opset(whole, 8);
    opset.add_string(1, domain), opset.add_int64(2, version);
  }
  return model;
}

}  // namespace

std::vector<Ort::ConstValueInfo> variables_of(const Ort::ConstGraph& graph) {
  std::vector<Ort::ConstValueInfo> inputs = graph.GetInputs();
  std::erase_if(inputs, [](const Ort::ConstValueInfo& x) { return x.IsConstantInitializer(); });
  return inputs;
}

std::vector<Ort::ConstValueInfo> reads_of(const Ort::ConstNode& node) {
  std::vector<Ort::ConstValueInfo> values = node.GetInputs();
  for (const Ort::ConstValueInfo& outer : node.GetImplicitInputs()) values.push_back(outer);
  std::erase_if(values, [](const Ort::ConstValueInfo& x) { return !x; });
  return values;
}

std::string model_of(const Ort::ConstGraph& graph) {
  std::string model;
  {
    pbf_writer whole(model);
    whole.add_int64(1, graph.GetOnnxIRVersion());
    write_graph({whole, 7}, graph, true);
  }
  return with_opsets(std::move(model), graph);
}

std::string model_of(const Ort::ConstNode& node, const Ort::ConstGraph& graph) {
  std::string model;
  {
    pbf_writer whole(model);
    whole.add_int64(1, graph.GetOnnxIRVersion());
    pbf_writer out(whole, 7);
    write_node({out, 1}, node);
    std::set<std::string> written;
    for (const Ort::ConstValueInfo& input : reads_of(node)) {
      if (!written.insert(input.GetName()).second) continue;
      if (input.IsConstantInitializer() &&
          value_of(input).GetTensorSizeInBytes() <= kMostSmallBytes) {
        write_tensor({out, 5}, input.GetName(), value_of(input));
      } else {
        write_value({out, 11}, input);
      }
    }
    for (const Ort::ConstValueInfo& output : node.GetOutputs()) {
      if (output) write_value({out, 12}, output);
    }
  }
  return with_opsets(std::move(model), graph);
}

}  // namespace kiln::ort
