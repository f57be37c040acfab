#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/tensor.h"

/// An ONNX model in memory, as its file states it. Weights point into the mapped file.
namespace kiln::onnx {

/// A value of a kind that no supported operator takes, such as a subgraph.
struct Opaque {};

using Attribute = std::variant<Opaque, int64_t, float, std::string, Tensor, std::vector<int64_t>,
                               std::vector<float>>;

struct Node {
  std::string name;
  std::string domain;  ///< Empty for the standard operators.
  std::string op_type;
  std::vector<std::string> inputs, outputs;  ///< An empty name skips an optional one.
  std::map<std::string, Attribute, std::less<>> attributes;

  /// "Add node 'sum'", by its first output where it has no name.
  std::string describe() const;
};

struct Axis {
  std::optional<int64_t> size;
  std::string label;  ///< A name for an open size. Equal labels do not promise equal sizes.
};

struct Input {
  std::string name;
  DType dtype = DType::F32;
  std::optional<std::vector<Axis>> shape;  ///< Absent if not even the rank is stated.

  /// "int64 [batch, sequence]"
  std::string describe() const;
};

struct Model {
  std::string source;  ///< Where it came from, for messages.
  std::map<std::string, int64_t> opsets;
  std::vector<Input> inputs;  ///< Only those without an initializer.
  std::vector<std::string> outputs;
  NamedTensors initializers;
  std::vector<Node> nodes;  ///< Each after those that it reads.
};

}  // namespace kiln::onnx
