#include "model/onnx_reader.h"

#include <queue>
#include <unordered_map>

#include "model/tensor_proto.h"
#include "model/wire.h"

// The numbers in the switches below are the field numbers of onnx.proto.

namespace kiln::onnx {
namespace {

/// The bytes of the last field with this number.
std::optional<std::string_view> field(std::string_view message, uint32_t number) {
  std::optional<std::string_view> found;
  for (Fields fields(message); fields.next();) {
    if (fields.number() == number) found = fields.bytes();
  }
  return found;
}

std::string read_domain(Fields& fields) {
  const std::string_view domain = fields.bytes();
  return std::string(domain == "ai.onnx" ? "" : domain);
}

std::pair<std::string, Attribute> read_attribute(std::string_view message, TensorReader& tensors) {
  std::string name;
  std::optional<Attribute> single;
  std::vector<int64_t> integers;
  std::vector<float> floats;
  int64_t kind = 0;
  for (Fields fields(message); fields.next();) {
    switch (fields.number()) {
      case 1: name = fields.bytes(); break;
      case 2: single = fields.real(); break;
      case 3: single = fields.integer(); break;
      case 4: single = std::string(fields.bytes()); break;
      case 5: single = tensors.read(fields.bytes()).tensor; break;
      case 7: fields.append_to(floats); break;
      case 8: fields.append_to(integers); break;
      case 20: kind = fields.integer(); break;
      default: break;
    }
  }
  // The oldest files state no kind, and proto3 writers leave out zeros, so both must be heeded.
  enum : uint8_t { kFloat = 1, kInt = 2, kString = 3, kFloats = 6, kInts = 7 };
  if (kind == kInts || !integers.empty()) return {name, integers};
  if (kind == kFloats || !floats.empty()) return {name, floats};
  if (kind == kFloat) return {name, single.value_or(0.0F)};
  if (kind == kInt) return {name, single.value_or(int64_t{0})};
  if (kind == kString) return {name, single.value_or(std::string())};
  return {name, single.value_or(Opaque{})};
}

Node read_node(std::string_view message, TensorReader& tensors) {
  Node node;
  for (Fields fields(message); fields.next();) {
    switch (fields.number()) {
      case 1: node.inputs.emplace_back(fields.bytes()); break;
      case 2: node.outputs.emplace_back(fields.bytes()); break;
      case 3: node.name = fields.bytes(); break;
      case 4: node.op_type = fields.bytes(); break;
      case 5: node.attributes.insert(read_attribute(fields.bytes(), tensors)); break;
      case 7: node.domain = read_domain(fields); break;
      default: break;
    }
  }
  return node;
}

std::vector<Axis> read_shape(std::string_view message) {
  std::vector<Axis> shape;
  for (Fields dims(message); dims.next();) {
    if (dims.number() != 1) continue;
    Axis& axis = shape.emplace_back();
    for (Fields fields(dims.bytes()); fields.next();) {
      if (fields.number() == 2) {
        axis.label = fields.bytes();
      } else if (fields.number() == 1) {
        // Some converters write -1 for an open size.
        if (const int64_t size = fields.integer(); size >= 0) axis.size = size;
      }
    }
  }
  return shape;
}

std::string value_name(std::string_view message) {
  return std::string(field(message, 1).value_or(""));
}

Input read_input(std::string_view message) {
  Input input;
  input.name = value_name(message);
  within(fmt::format("input '{}'", input.name), [&] {
    const auto tensor_type = field(field(message, 2).value_or(""), 1);
    if (!tensor_type) reject("only tensors are supported as inputs");
    int64_t type_code = 0;
    for (Fields fields(*tensor_type); fields.next();) {
      if (fields.number() == 1) {
        type_code = fields.integer();
      } else if (fields.number() == 2) {
        input.shape = read_shape(fields.bytes());
      }
    }
    input.dtype = dtype_from_onnx(type_code);
  });
  return input;
}

/// Puts each node after those that it reads, and otherwise keeps the file's order.
std::vector<Node> sorted(std::vector<Node> nodes) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].outputs) {
      if (!name.empty() && !producers.emplace(name, i).second) {
        reject("more than one node makes '{}'", name);
      }
    }
  }
  std::vector<std::vector<size_t>> readers(nodes.size());
  std::vector<int> awaited(nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].inputs) {
      if (const auto producer = producers.find(name); producer != producers.end()) {
        readers[producer->second].push_back(i);
        ++awaited[i];
      }
    }
    if (awaited[i] == 0) ready.push(i);
  }
  std::vector<Node> result;
  while (!ready.empty()) {
    const size_t next = ready.top();
    ready.pop();
    result.push_back(std::move(nodes[next]));
    for (const size_t reader : readers[next]) {
      if (--awaited[reader] == 0) ready.push(reader);
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (awaited[i] > 0) reject("the graph has a cycle, on which {} waits", nodes[i].describe());
  }
  return result;
}

void read_graph(std::string_view message, TensorReader& tensors, Model& model) {
  std::vector<std::string_view> inputs;
  for (Fields fields(message); fields.next();) {
    switch (fields.number()) {
      case 1: model.nodes.push_back(read_node(fields.bytes(), tensors)); break;
      case 5: {
        auto [name, tensor] = tensors.read(fields.bytes());
        model.initializers.emplace(std::move(name), std::move(tensor));
        break;
      }
      case 11: inputs.push_back(fields.bytes()); break;
      case 12: model.outputs.push_back(value_name(fields.bytes())); break;
      case 15: reject("sparse initializers are not supported");
      default: break;
    }
  }
  for (const std::string_view input : inputs) {
    if (!model.initializers.contains(value_name(input))) model.inputs.push_back(read_input(input));
  }
  if (model.outputs.empty()) reject("the graph has no outputs");
  model.nodes = sorted(std::move(model.nodes));
}

std::pair<std::string, int64_t> read_opset(std::string_view message) {
  std::pair<std::string, int64_t> opset;
  for (Fields fields(message); fields.next();) {
    if (fields.number() == 1) {
      opset.first = read_domain(fields);
    } else if (fields.number() == 2) {
      opset.second = fields.integer();
    }
  }
  return opset;
}

Model parse_model(TensorReader& tensors) {
  Model model;
  std::optional<std::string_view> graph;
  for (Fields fields(tensors.file_bytes()); fields.next();) {
    if (fields.number() == 7) {
      graph = fields.bytes();
    } else if (fields.number() == 8) {
      model.opsets.insert(read_opset(fields.bytes()));
    }
  }
  if (!graph) reject("the file holds no graph: it was cut short, or is not an ONNX model");
  if (model.opsets.empty()) reject("the file names no opset: it may have been cut short");
  read_graph(*graph, tensors, model);
  return model;
}

}  // namespace

Model read_model(const Path& path) {
  return within(path.string(), [&] {
    TensorReader tensors(path);
    if (tensors.file_bytes().empty()) reject("the file is empty");
    Model model = parse_message("an ONNX model", [&] { return parse_model(tensors); });
    model.source = path.string();
    return model;
  });
}

}  // namespace kiln::onnx
