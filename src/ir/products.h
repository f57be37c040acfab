#pragma once

#include "ir/graph.h"

/// The operands of matmuls and convolutions, by name.
namespace kiln {

struct ProductOperands {
  Value input = nullptr, weights = nullptr;
  /// Each of these is null where the node has none. Only quantised operators have the last two.
  Value bias = nullptr, scale = nullptr, padding = nullptr;

  static ProductOperands of(Value product);
  /// In the order in which a node has them.
  Values list() const;
};

/// The filter's size on each axis of a convolution's or a pooling's windows.
Shape taps_of(Value node);
const op::Sliding& sliding_of(Value node);

/// The terms in each sum of a matmul or a convolution: the K of its GEMM.
Dim terms_per_sum(Value product);

/// The matmul that does the same as a convolution whose windows are single pixels.
Op matmul_for(Value convolution);

/// Of its two products. For a packed attention, as if its sequences were equally long.
Dim attention_flops(Value attention);

}  // namespace kiln
