#pragma once

#include <set>

#include "ir/graph.h"
#include "model/model.h"

namespace kiln {

/// The inputs that a graph is built for: the model's own, or a special case of them. Their open
/// axes are the size symbols, numbered in order.
struct Signature {
  std::vector<onnx::Input> inputs;
  NamedTensors values;  ///< Inputs whose very elements are fixed.
};

/// What a signature leaves open that decides a rank or an axis.
struct Unknowns {
  std::set<std::string> shapes, values;  ///< Names of inputs.
};

/// Refuses a model with operators that are not supported, naming them all.
void require_supported_operators(const onnx::Model& model);

/// The model's meaning, with nothing optimised beyond arithmetic on shapes.
std::variant<Graph, Unknowns> import_model(const onnx::Model& model, const Signature& signature);

/// Sorted names, with their domain before them unless it is the standard one.
std::vector<std::string> supported_operators();

}  // namespace kiln
