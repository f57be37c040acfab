#include "model/onnx_reader.h"

#include "model/format_diagnostics.h"
#include "model/normal_form.h"
#include "model/onnx_fields.h"
#include "model/wire.h"
#include "support/algorithm.h"
#include "support/limits.h"
#include "support/progress.h"

namespace kiln::onnx {
namespace {

std::string domain_field(std::string_view message, uint32_t number) {
  const std::string domain = text_field(message, number);
  return domain == "ai.onnx" ? "" : domain;
}

/// Functions of one name are told apart by their overload.
std::string overloaded(const std::string& name, const std::string& overload) {
  return overload.empty() ? name : name + ":" + overload;
}

Opsets read_opsets(std::string_view message, uint32_t number) {
  Opsets opsets;
  for (ProtoFields entries(message); entries.next();) {
    if (entries.number() != number) continue;
    const std::string_view entry = entries.bytes();
    for (ProtoFields fields(entry); fields.next();) {
      if (fields.number() != OperatorSetIdProto::kVersion) continue;
      // Of several imports of one domain, onnx.proto says that the highest version counts.
      int64_t& version = opsets[domain_field(entry, OperatorSetIdProto::kDomain)];
      version = std::max(version, fields.integer());
    }
  }
  return opsets;
}

std::vector<Axis> read_shape(std::string_view message) {
  std::vector<Axis> shape;
  for (ProtoFields dims(message); dims.next();) {
    if (dims.number() != TensorShapeProto::kDim) continue;
    Axis& axis = shape.emplace_back();
    check_rank(shape.size());
    for (ProtoFields fields(dims.bytes()); fields.next();) {
      if (fields.number() == TensorShapeProto::kDimParam) {
        axis.label = fields.bytes();
      } else if (fields.number() == TensorShapeProto::kDimValue) {
        // Some converters write -1 for an open size.
        if (const int64_t size = fields.integer(); size >= 0) axis.size = size;
      }
    }
  }
  return shape;
}

ValueInfo read_value_info(std::string_view message) {
  ValueInfo value{text_field(message, ValueInfoProto::kName), ValueInfo::Tensor};
  std::string_view type = field(message, ValueInfoProto::kType).value_or("");
  const auto unwrap = [&](uint32_t number) {
    const auto wrapper = field(type, number);
    if (wrapper) type = field(*wrapper, TypeProto::kElemType).value_or("");
    return wrapper.has_value();
  };
  value.is_optional = unwrap(TypeProto::kOptionalType);
  if (unwrap(TypeProto::kSequenceType)) value.kind = ValueInfo::Sequence;
  const auto tensor_type = field(type, TypeProto::kTensorType);
  if (!tensor_type) reject("only tensors and sequences of them are supported");
  int64_t type_code = 0;
  for (ProtoFields fields(*tensor_type); fields.next();) {
    if (fields.number() == TypeProto::kElemType) {
      type_code = fields.integer();
    } else if (fields.number() == TypeProto::kShape) {
      value.shape = read_shape(fields.bytes());
    }
  }
  value.dtype = dtype_from_onnx(type_code);
  return value;
}

/// Only a model's own inputs must state their types.
ValueInfo read_loose_value_info(std::string_view message) {
  try {
    return read_value_info(message);
  } catch (const InputError&) {
    return {text_field(message, ValueInfoProto::kName)};
  }
}

/// An input that states no type has that of its default.
ValueInfo read_overridable(std::string_view message, const Tensor& default_value) {
  ValueInfo input = read_loose_value_info(message);
  if (input.kind != ValueInfo::Unknown) return input;
  return {input.name, ValueInfo::Tensor, false, default_value.dtype()};
}

/// Reads the messages that hold nodes, under one set of opsets.
struct GraphReader {
  TensorReader& tensors;
  const Opsets& opsets;
  int64_t& nodes_read;
  int depth = 0;

  std::pair<std::string, Attribute> attribute(std::string_view message) const {
    const std::string name = text_field(message, AttributeProto::kName);
    std::optional<Attribute> single;
    std::vector<int64_t> integers;
    std::vector<float> floats;
    std::vector<std::string> strings;
    int64_t kind = 0;
    for (ProtoFields fields(message); fields.next();) {
      switch (fields.number()) {
        case AttributeProto::kFloat: single = fields.real(); break;
        case AttributeProto::kInt: single = fields.integer(); break;
        case AttributeProto::kString: single = std::string(fields.bytes()); break;
        case AttributeProto::kTensor: single = tensors.read(fields.bytes()).tensor; break;
        case AttributeProto::kGraph: single = subgraph(fields.bytes()); break;
        case AttributeProto::kFloats: fields.append_to(floats); break;
        case AttributeProto::kInts: fields.append_to(integers); break;
        case AttributeProto::kStrings: strings.emplace_back(fields.bytes()); break;
        case AttributeProto::kType: kind = fields.integer(); break;
        case AttributeProto::kSparseTensor:
          single = tensors.read_sparse(fields.bytes()).tensor;
          break;
        default: break;
      }
    }
    if (const std::string outer = text_field(message, AttributeProto::kRefAttrName); !outer.empty())
      return {name, AttributeReference{outer}};
    // The oldest files state no kind, and proto3 writers leave out zeros, so both must be heeded.
    if (kind == AttributeProto::kTypeInts || !integers.empty()) return {name, integers};
    if (kind == AttributeProto::kTypeFloats || !floats.empty()) return {name, floats};
    if (kind == AttributeProto::kTypeStrings || !strings.empty()) return {name, strings};
    if (kind == AttributeProto::kTypeFloat) return {name, single.value_or(0.0F)};
    if (kind == AttributeProto::kTypeInt) return {name, single.value_or(int64_t{0})};
    if (kind == AttributeProto::kTypeString) return {name, single.value_or(std::string())};
    return {name, single.value_or(Opaque{})};
  }

  ModelNode node(std::string_view message) const {
    ModelNode result{text_field(message, NodeProto::kName),
                     domain_field(message, NodeProto::kDomain),
                     overloaded(text_field(message, NodeProto::kOpType),
                                text_field(message, NodeProto::kOverload))};
    if (opsets.contains(result.domain)) result.opset = opsets.at(result.domain);
    for (ProtoFields fields(message); fields.next();) {
      switch (fields.number()) {
        case NodeProto::kInput: result.inputs.emplace_back(fields.bytes()); break;
        case NodeProto::kOutput: result.outputs.emplace_back(fields.bytes()); break;
        case NodeProto::kAttribute: result.attributes.insert(attribute(fields.bytes())); break;
        default: break;
      }
    }
    // A custom operator reads its attributes at every run, when the file may have been rewritten.
    for (auto& [name, value] : result.attributes) {
      auto* tensor = std::get_if<Tensor>(&value);
      if (tensor && !(result.domain.empty() && result.op_type == "Constant"))
        *tensor = tensor->cloned();
    }
    return result;
  }

  Subgraph subgraph(std::string_view message) const {
    if (depth == limits::kNesting)
      reject("subgraphs are nested more than {} deep", limits::kNesting);
    return std::make_shared<ModelGraph>(
        GraphReader{tensors, opsets, nodes_read, depth + 1}.graph(message));
  }

  /// Before any is read, so that too many are refused at once.
  void count_nodes(std::string_view message, uint32_t number) const {
    for (ProtoFields fields(message); fields.next();)
      nodes_read += fields.number() == number ? 1 : 0;
    check_deadline_if_due();
    if (nodes_read > limits::kNodes) reject("the model has more than {} nodes", limits::kNodes);
  }

  ModelGraph graph(std::string_view message) const {
    count_nodes(message, GraphProto::kNode);
    ModelGraph result;
    std::vector<std::string_view> inputs;
    const auto keep = [&](const NamedTensor& x) { result.initializers.emplace(x.name, x.tensor); };
    for (ProtoFields fields(message); fields.next();) {
      switch (fields.number()) {
        case GraphProto::kNode: result.nodes.push_back(node(fields.bytes())); break;
        case GraphProto::kInitializer: keep(tensors.read(fields.bytes())); break;
        case GraphProto::kInput: inputs.push_back(fields.bytes()); break;
        case GraphProto::kOutput:
          result.outputs.push_back(read_loose_value_info(fields.bytes()));
          break;
        case GraphProto::kSparseInitializer: keep(tensors.read_sparse(fields.bytes())); break;
        default: break;
      }
    }
    for (const std::string_view input : inputs) {
      const std::string name = text_field(input, ValueInfoProto::kName);
      if (const auto found = result.initializers.find(name); found != result.initializers.end()) {
        if (depth == 0) result.overridable.push_back(read_overridable(input, found->second));
        continue;
      }
      result.inputs.push_back(within(fmt::format("input '{}'", name), [&] {
        return depth == 0 ? read_value_info(input) : read_loose_value_info(input);
      }));
    }
    return result;
  }

  void add_function(std::string_view message, Functions& functions) const {
    count_nodes(message, FunctionProto::kNode);
    Opsets own = read_opsets(message, FunctionProto::kOpsetImport);
    own.insert(opsets.begin(), opsets.end());
    const GraphReader reader{tensors, own, nodes_read, depth};
    Function& function = functions[{domain_field(message, FunctionProto::kDomain),
                                    overloaded(text_field(message, FunctionProto::kName),
                                               text_field(message, FunctionProto::kOverload))}];
    for (ProtoFields fields(message); fields.next();) {
      switch (fields.number()) {
        case FunctionProto::kInput:
          function.body.inputs.push_back({std::string(fields.bytes())});
          break;
        case FunctionProto::kOutput:
          function.body.outputs.push_back({std::string(fields.bytes())});
          break;
        case FunctionProto::kNode:
          function.body.nodes.push_back(reader.node(fields.bytes()));
          break;
        case FunctionProto::kAttributeProto:
          function.defaults.insert(reader.attribute(fields.bytes()));
          break;
        default: break;
      }
    }
  }
};

bool holds_graph(std::string_view proto) {
  try {
    return field(proto, ModelProto::kGraph) && field(proto, ModelProto::kOpsetImport);
  } catch (const protozero::exception&) {
    return false;
  }
}

ModelGraph read_normal_graph(std::string_view proto, TensorReader& tensors) {
  const auto graph = field(proto, ModelProto::kGraph);
  if (!graph) reject("the file holds no graph: it was cut short, or is not an ONNX model");
  const Opsets opsets = read_opsets(proto, ModelProto::kOpsetImport);
  if (opsets.empty()) reject("the file names no opset: it may have been cut short");
  int64_t nodes_read = 0;
  const GraphReader reader{tensors, opsets, nodes_read};
  Functions functions;
  for (ProtoFields fields(proto); fields.next();) {
    if (fields.number() == ModelProto::kFunctions) reader.add_function(fields.bytes(), functions);
  }
  const ModelGraph written = reader.graph(*graph);
  if (written.outputs.empty()) reject("the graph has no outputs");
  return normalise(written, functions);
}

}  // namespace

Model parse_model(const Bytes& proto, const WeightSource& weights, const std::string& source) {
  return within(source, [&] {
    if (proto.view.empty()) reject("the file is empty; download or export it again");
    TensorReader tensors(proto, weights);
    try {
      ModelGraph graph =
          parse_message("an ONNX model", [&] { return read_normal_graph(proto.view, tensors); });
      return Model{std::move(graph), source, proto, tensors.weight_files(),
                   tensors.expanded_bytes()};
    } catch (const InputError&) {
      if (!holds_graph(proto.view)) refuse_other_formats(proto.view, source);
      throw;
    }
  });
}

Model read_model(const Path& path) {
  const Bytes file = within(path.string(), [&] { return map_file(path, FileGuard::kModel); });
  return while_unchanged({file}, [&] { return parse_model(file, files_beside(path), path); });
}

Model model_from_bytes(std::string_view bytes) {
  const auto refuse = [](const std::string& location) -> Bytes {
    reject("{} cannot be found for a model in memory; give the model's path", location);
  };
  return parse_model(Bytes::of(std::string(bytes)), refuse, "the model");
}

}  // namespace kiln::onnx
