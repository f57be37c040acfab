#pragma once

#include "model/model.h"

namespace kiln::quantise {

/// A MatMul, a Gemm or a Conv with constant weights.
struct Product {
  const onnx::Node* node;
  Tensor weights;
  int column_axis;  ///< Of the weights: the one that the result keeps.

  bool is_convolution() const { return node->op_type == "Conv"; }
  /// The multiplications that it makes of each element of its input.
  double work_per_element() const;
};

/// The products that read one value. They are quantised together, or not at all.
struct Layer {
  std::string input;
  std::vector<Product> products;

  bool is_convolution() const { return products[0].is_convolution(); }
  /// That of its first node.
  std::string name() const;
};

struct Layers {
  std::vector<Layer> worthwhile;
  /// The other products, each with the reason why 8 bits would gain nothing.
  std::vector<std::pair<std::string, std::string_view>> passed_over;
};

/// Those of the outermost graph. The model must outlive them.
Layers find_layers(const onnx::Model& model);

/// Of two convolutions whose results are added, the first has to be stored. These are such results,
/// each with the input of its layer.
std::map<std::string, std::string> find_shortcuts(const onnx::Model& model, const Layers& layers);

}  // namespace kiln::quantise
