#pragma once

#include "ir/graph.h"

namespace kiln {

/// A value that is the same in every run, and how a target makes it, once, at load.
struct Weight {
  Graph recipe;                 ///< Has one output.
  std::vector<Tensor> sources;  ///< The recipe's inputs, as the model holds them.
};

/// A graph whose only constants are single numbers. Its last inputs are the weights.
struct WeightedGraph {
  Graph graph;
  std::vector<Weight> weights;
};

/// Takes the constants out of a graph and, if `precompute`, the work that depends on them alone.
/// A matrix is stored by columns if each of its readers is a matmul that `prefers_columns`.
WeightedGraph extract_weights(const Graph& graph, bool precompute,
                              const std::function<bool(Value matmul)>& prefers_columns = {});

}  // namespace kiln
